import type { Bounds } from '../../rocksdb/database.js';

const isBelow = (a: Uint8Array, b: Uint8Array): boolean => Buffer.compare(a, b) < 0;

/** The runs of keys that were deleted as a whole, which hide the base. A scan keeps the one it began with. */
export class ClearedRuns {
  /** In order, and apart from each other. */
  readonly runs: readonly Bounds[];

  constructor(runs: readonly Bounds[] = []) {
    this.runs = runs;
  }

  with(bounds: Bounds): ClearedRuns {
    let gte: Uint8Array = Buffer.from(bounds.gte);
    let lt: Uint8Array = Buffer.from(bounds.lt);
    const runs = this.runs;
    const first = this.#firstEndingAbove(gte);
    let end = first;
    for (let run; (run = runs[end]) && isBelow(run.gte, lt); end++) {
      if (isBelow(run.gte, gte)) gte = run.gte;
      if (isBelow(lt, run.lt)) lt = run.lt;
    }
    return new ClearedRuns(runs.toSpliced(first, end - first, { gte, lt }));
  }

  has(key: Uint8Array): boolean {
    const run = this.runs[this.#firstEndingAbove(key)];
    return run !== undefined && !isBelow(key, run.gte);
  }

  /** What is left of `bounds`, in order. */
  outside({ gte, lt }: Bounds): Bounds[] {
    const left: Bounds[] = [];
    for (let at = this.#firstEndingAbove(gte), run; (run = this.runs[at]) && isBelow(run.gte, lt); at++) {
      if (isBelow(gte, run.gte)) left.push({ gte, lt: run.gte });
      gte = run.lt;
    }
    return isBelow(gte, lt) ? [...left, { gte, lt }] : left;
  }

  #firstEndingAbove(key: Uint8Array): number {
    let low = 0;
    for (let high = this.runs.length; low < high;) {
      const middle = (low + high) >> 1;
      if (isBelow(key, this.runs[middle]!.lt)) high = middle;
      else low = middle + 1;
    }
    return low;
  }
}
