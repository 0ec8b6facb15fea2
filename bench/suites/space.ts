// How soon the space of removed state comes back, with default options and no call to `compact`.
import { subscribe } from 'node:diagnostics_channel';
import { lstatSync, mkdtempSync, readdirSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { type Backend, openBackend, openJob, planRestore } from 'keygroups';
import { longestDelay, progress } from '../measure.js';
import type { Row } from '../table.js';
import { keyOf, valueOf } from '../workload.js';

export const REMOVALS = ['dropped', 'deleted', 'expired'] as const;
type Removal = (typeof REMOVALS)[number];

export interface SpaceFlags {
  readonly megabytes: readonly number[];
  readonly removal: readonly Removal[];
  readonly valueBytes: number;
}

const TTL_MS = 3_600_000;
/** Light traffic: this many writes, ten times a second, and a checkpoint every second. */
const WRITES_PER_BEAT = 10;

export async function benchSpace(flags: SpaceFlags, scratch: string): Promise<Row[]> {
  subscribe('keygroups:background-error', (event) => progress(String((event as { error: unknown }).error)));
  const rows: Row[] = [];
  for (const megabytes of flags.megabytes) {
    for (const removal of flags.removal) {
      const dir = mkdtempSync(join(scratch, 'space-'));
      rows.push(await measureRemoval(megabytes, removal, flags.valueBytes, dir));
      await rm(dir, { recursive: true });
    }
  }
  return rows;
}

async function measureRemoval(
  megabytes: number,
  removal: Removal,
  valueBytes: number,
  scratch: string,
): Promise<Row> {
  const [store, dir] = [join(scratch, 'store'), join(scratch, 'local')];
  const workload = { keys: Math.round((megabytes * 1e6) / valueBytes), valueBytes };
  let now = 0;
  const job = await openJob({ store, retain: 1 });
  const backend = await openBackend({ store, dir, now: () => now });
  const state = backend.value('doomed', removal === 'expired' ? { ttlMs: TTL_MS } : {});
  const sizes = async (): Promise<number[]> => {
    const checkpoint = await job.checkpoint([backend]);
    return [diskBytesUnder(store), diskBytesUnder(dir), planRestore(checkpoint, backend.range).bytes];
  };

  progress(`${megabytes} MB ${removal}`);
  await forEachKey(backend, workload.keys, (index) => state.set(keyOf(index), valueOf(workload, index, 0)));
  await backend.idle();
  const before = await sizes();
  if (removal === 'dropped') backend.drop('doomed');
  else if (removal === 'expired') now += TTL_MS;
  else await forEachKey(backend, workload.keys, (index) => state.delete(keyOf(index)));

  // A minute for each 60 MB.
  const start = performance.now();
  const seconds = (): number => (performance.now() - start) / 1000;
  let shares: number[] = [1];
  const delayMs = await longestDelay(async () => {
    for (let second = 0; Math.max(...shares) > 0.25 && seconds() < megabytes; second++) {
      for (let write = 0; write < 10 * WRITES_PER_BEAT; write++) {
        backend.value('light').set(keyOf(write), valueOf(workload, write, second));
        if (write % WRITES_PER_BEAT === 0) await setTimeout(100);
      }
      shares = (await sizes()).map((bytes, at) => bytes / before[at]!);
    }
  });
  const row = {
    state: `${megabytes} MB ${removal}`,
    'seconds until all are at most 0.25': Math.max(...shares) > 0.25 ? `over ${megabytes}` : seconds(),
    store: shares[0]!,
    'local disk': shares[1]!,
    'cold download': shares[2]!,
    'longest event-loop delay, ms': delayMs,
  };
  await Promise.all([backend.close(), job.close()]);
  return row;
}

async function forEachKey(backend: Backend, keys: number, write: (index: number) => void): Promise<void> {
  for (let index = 0; index < keys; index++) {
    write(index);
    if (backend.needsDrain) await backend.drain();
  }
}

/** As `du` counts: with the space that is reserved, and hard links once. */
function diskBytesUnder(dir: string): number {
  const blocks = new Map<number, number>();
  const visit = (path: string): void => {
    const stats = lstatSync(path, { throwIfNoEntry: false });
    if (stats) blocks.set(stats.ino, stats.blocks);
    try {
      if (stats?.isDirectory()) for (const name of readdirSync(path)) visit(join(path, name));
    } catch {
      // A rebuild has removed the folder.
    }
  };
  visit(dir);
  return 512 * [...blocks.values()].reduce((sum, count) => sum + count, 0);
}
