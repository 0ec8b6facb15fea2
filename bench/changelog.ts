// What a changelog costs and saves, on a file log and a directory store. docs/benchmarks.md gives the method.
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { Command } from 'commander';
import { type Backend, type BackendOptions, fileChangelog, type Job, openBackend, openJob } from 'keygroups';
import { type CommonFlags, count, runProgram, withCommonFlags } from './flags.js';
import { hardware, median, progress, scratchFolder, timed } from './measure.js';
import { formatNumber, markdownTable, type Row } from './table.js';
import { KEY_PICKER_SEED, keyOf, valueOf, type Workload, xorshift32 } from './workload.js';

type Flags = CommonFlags & { readonly keys: number };

const KEYS_PER_COMMIT = 1000;
const COMMITS = 20;
const SNAPSHOTS = 5;
const CHANGED_SHARE = 0.01;
const codec = { encode: (value: Uint8Array) => value, decode: (bytes: Uint8Array) => bytes };

/** One job, and the round in which each of its keys was last written. */
class Subject {
  readonly #workload: Workload;
  readonly #job: Job;
  readonly #backend: Backend;
  readonly #rounds: Uint16Array;
  #round = 0;
  #picker = KEY_PICKER_SEED;

  constructor(workload: Workload, job: Job, backend: Backend) {
    this.#workload = workload;
    this.#job = job;
    this.#backend = backend;
    this.#rounds = new Uint16Array(workload.keys);
  }

  async load(): Promise<void> {
    const state = this.#backend.value('state', { codec });
    for (let index = 0; index < this.#workload.keys; index++) {
      state.set(keyOf(index), valueOf(this.#workload, index, 0));
      if (index % 500 === 0) await nextTurn();
    }
    await this.#job.checkpoint([this.#backend]);
  }

  /** Changes random keys, and times the checkpoint alone. */
  async commit(keys: number, light: boolean): Promise<{ ms: number; recordBytes: number }> {
    const state = this.#backend.value('state', { codec });
    this.#round++;
    for (let done = 0; done < keys; done++) {
      const index = ((this.#picker = xorshift32(this.#picker)) >>> 0) % this.#workload.keys;
      state.set(keyOf(index), valueOf(this.#workload, index, (this.#rounds[index] = this.#round)));
    }
    const start = performance.now();
    const checkpoint = await this.#job.checkpoint([this.#backend], { light });
    return { ms: performance.now() - start, recordBytes: JSON.stringify(checkpoint).length };
  }

  async medianCommit(times: number, light: boolean): Promise<{ ms: number; recordBytes: number }> {
    const results = [];
    for (let done = 0; done < times; done++) results.push(await this.commit(KEYS_PER_COMMIT, light));
    return { ms: median(results.map(({ ms }) => ms)), recordBytes: results.at(-1)!.recordBytes };
  }

  /** Throws unless a sample of the keys has the values last written. */
  check(restored: Backend): void {
    const state = restored.value('state', { codec });
    for (let index = 0; index < this.#workload.keys; index += 101) {
      const value = state.get(keyOf(index));
      if (!value || !valueOf(this.#workload, index, this.#rounds[index]!).equals(value))
        throw new Error(`${keyOf(index)} was restored with a wrong value`);
    }
  }
}

async function measure(workload: Workload, root: string, runs: number): Promise<Record<string, number>> {
  const options = {
    store: join(root, 'store'),
    dir: join(root, 'state'),
    changelog: fileChangelog(join(root, 'log')),
  };
  // While the empty first snapshot is retained, the log keeps everything.
  const job = await openJob({ store: options.store, retain: SNAPSHOTS + 2 });
  const backend = await openBackend(options);
  await job.checkpoint([backend]);
  const subject = new Subject(workload, job, backend);
  progress(`Loading ${formatNumber(workload.keys)} keys`);
  await subject.load();
  const light = await subject.medianCommit(COMMITS, true);
  await subject.commit(0, false);
  const snapshot = await subject.medianCommit(SNAPSHOTS - 1, false);
  for (let left = Math.ceil(workload.keys * CHANGED_SHARE); left > 0; left -= KEYS_PER_COMMIT)
    await subject.commit(Math.min(left, KEYS_PER_COMMIT), true);
  await Promise.all([backend.close(), job.close()]);

  const restore = async (changes: Partial<BackendOptions>, times: number): Promise<number> => {
    const samples = [];
    for (let run = 0; run < times; run++) {
      if (changes.dir) rmSync(changes.dir, { recursive: true, force: true });
      let restored!: Backend;
      samples.push(await timed(async () => (restored = await openBackend({ ...options, ...changes }))));
      if ((restored.restored.changelog!.snapshotId === undefined) !== (changes.cleanStart === true))
        throw new Error('The restore took another way than the one being measured');
      const { ms, changelog } = restored.restored;
      progress(
        `  fetch ${formatNumber(ms.fetch)} ms, open ${formatNumber(ms.open)} ms, replay ${formatNumber(changelog!.ms.replay)} ms`,
      );
      subject.check(restored);
      await restored.close();
    }
    return median(samples);
  };
  progress('Restoring');
  const dir = join(root, 'empty');
  const [localMs, coldMs] = [await restore({}, runs), await restore({ dir }, runs)];
  const wholeLogMs = await restore({ dir, cleanStart: true }, 1);
  return {
    'Light commit (ms)': light.ms,
    'Snapshot (ms)': snapshot.ms,
    "Light commit's record (bytes)": light.recordBytes,
    "Snapshot's record (bytes)": snapshot.recordBytes,
    'Restore: local snapshot and replay (ms)': localMs,
    'Restore: stored snapshot and replay (ms)': coldMs,
    'Restore: the whole log (ms)': wholeLogMs,
    'Whole log over local snapshot': wholeLogMs / localMs,
    'Whole log over stored snapshot': wholeLogMs / coldMs,
  };
}

async function main({ keys, valueBytes, runs, dir, json }: Flags): Promise<void> {
  const scratch = scratchFolder(dir);
  const results = [];
  for (const [index, size] of [Math.ceil(keys / 100), Math.ceil(keys / 10), keys].entries()) {
    const root = join(scratch, String(index));
    results.push({ keys: size, figures: await measure({ keys: size, valueBytes }, root, runs) });
    rmSync(root, { recursive: true });
  }
  if (json) return console.log(JSON.stringify({ hardware: hardware(), valueBytes, results }));
  const rows: Row[] = Object.keys(results[0]!.figures).map((name) => ({ Measure: name }));
  for (const { keys, figures } of results) {
    for (const row of rows) row[`${formatNumber(keys)} keys`] = figures[row.Measure!]!;
  }
  console.log(`${markdownTable(rows)}\n\n${hardware()}`);
}

await runProgram(
  withCommonFlags(new Command('bench:changelog'))
    .description('Times light commits and restores with a changelog, at three sizes of state.')
    .option('--keys <n>', 'keys in the largest state', count, 5_000_000)
    .action(main),
);
