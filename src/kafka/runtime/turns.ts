const TURN_MS = 5;

/**
 * Shares the thread among partitions: one of them runs its handler for a short while in each pass of the
 * event loop. However many have a backlog, heartbeats, uploads and restores get a step in between.
 */
export class Turns {
  readonly #waiting: ((endsAt: number) => void)[] = [];

  /** Resolves to the `performance.now()` at which the caller should ask again. */
  next(): Promise<number> {
    return new Promise((resolve) => {
      if (this.#waiting.push(resolve) === 1) setImmediate(this.#grant);
    });
  }

  readonly #grant = (): void => {
    this.#waiting.shift()!(performance.now() + TURN_MS);
    if (this.#waiting.length > 0) setImmediate(this.#grant);
  };
}
