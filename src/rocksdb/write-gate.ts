import { KeyGroupsError } from '../base/errors.js';

export const WAIT_LIMIT_MS = 120_000;
/** For a borrower whose work never overlaps a cut, or that only reads. */
export const NO_GATE = new Int32Array(1);

/**
 * A lock between threads on one database's log. A worker that clips or merges holds it for each batch
 * and a cut holds it throughout, so that a cut never falls inside a log record that is being written.
 */
export class WriteGate {
  readonly shared: Int32Array;

  constructor(shared: Int32Array = new Int32Array(new SharedArrayBuffer(4))) {
    this.shared = shared;
  }

  hold<T>(work: () => T): T {
    while (Atomics.compareExchange(this.shared, 0, 0, 1) !== 0) {
      if (Atomics.wait(this.shared, 0, 1, WAIT_LIMIT_MS) === 'timed-out') {
        throw new KeyGroupsError('UNAVAILABLE', 'A background write is stuck; check the local disk');
      }
    }
    try {
      return work();
    } finally {
      Atomics.store(this.shared, 0, 0);
      Atomics.notify(this.shared, 0);
    }
  }
}
