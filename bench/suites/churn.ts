// What an operation costs after many rows have come and gone, beside what it costs in a new state. Each
// workload runs in a process of its own, in one synchronous loop, so no background work helps it.
import { mkdtempSync } from 'node:fs';
import { join } from 'node:path';
import { openBackend } from 'keygroups';
import { inNewProcess, median, peakResidentMiB, progress } from '../measure.js';
import type { Row } from '../table.js';
import { CHURN_WORKLOADS, type ChurnWorkload } from './churn-workloads.js';

/** Each figure is the median of this many timings. */
const SAMPLES = 9;
/** How many rows pass during one timing, and how often a workload's probe is called in it. */
const SAMPLE_ROWS = 2000;
const SAMPLE_PROBES = 20;

interface Case {
  readonly name: string;
  readonly rows: number;
  readonly scratch: string;
}

export async function benchChurn(names: readonly string[], rows: number, scratch: string): Promise<Row[]> {
  const results: Row[] = [];
  for (const name of names) {
    progress(name);
    results.push(await inNewProcess(import.meta.url, 'measureCase', { name, rows, scratch } satisfies Case));
  }
  return results;
}

export async function measureCase({ name, rows, scratch }: Case): Promise<Row> {
  const dir = mkdtempSync(join(scratch, 'churn-'));
  const clock = { now: 0 };
  const backend = await openBackend({ store: join(dir, 'checkpoints'), dir, now: () => clock.now });
  let states = 0;
  const newRun = (): Run => new Run(CHURN_WORKLOADS[name]!(backend, `state-${states++}`), clock);
  // A cold compiler or cache would make the start slow, and so flatter the ratio.
  newRun().pass(10 * SAMPLE_ROWS);
  const first = median(Array.from({ length: SAMPLES }, () => newRun().sample()));
  const run = newRun();
  run.pass(rows);
  const last = median(Array.from({ length: SAMPLES }, () => run.sample()));
  await backend.close();
  return {
    workload: name,
    'µs at the start': first,
    [`µs after ${rows.toLocaleString('en-US')}`]: last,
    ratio: last / first,
    'peak resident MiB': peakResidentMiB(),
  };
}

/** One workload in states of its own. The clock ticks once for each row. */
class Run {
  readonly #operations: ReturnType<ChurnWorkload>;
  readonly #clock: { now: number };
  #row = 0;

  constructor(operations: ReturnType<ChurnWorkload>, clock: { now: number }) {
    this.#operations = operations;
    this.#clock = clock;
  }

  pass(rows: number): void {
    for (const end = this.#row + rows; this.#row < end; this.#clock.now++) this.#operations.pass(this.#row++);
  }

  /** Microseconds for a row to pass or, if the workload has a probe, for one call of that. */
  sample(): number {
    const { probe } = this.#operations;
    if (!probe) return microseconds(() => this.pass(SAMPLE_ROWS)) / SAMPLE_ROWS;
    let total = 0;
    for (let call = 0; call < SAMPLE_PROBES; call++) {
      this.pass(10);
      total += microseconds(probe);
    }
    return total / SAMPLE_PROBES;
  }
}

function microseconds(work: () => void): number {
  const start = performance.now();
  work();
  return 1000 * (performance.now() - start);
}
