/** Callers who wait for a condition that background work brings about, and hear of it when that work fails. */
export class Waiters {
  readonly #waiting = new Set<{ isDone(): boolean; resolve(): void; reject(error: unknown): void }>();

  async until(isDone: () => boolean): Promise<void> {
    if (!isDone())
      await new Promise<void>((resolve, reject) => this.#waiting.add({ isDone, resolve, reject }));
  }

  /** Call when a condition may have come true. */
  check(): void {
    for (const waiter of this.#waiting) if (waiter.isDone() && this.#waiting.delete(waiter)) waiter.resolve();
  }

  /** Later callers wait anew. */
  fail(error: unknown): void {
    for (const waiter of this.#waiting) waiter.reject(error);
    this.#waiting.clear();
  }
}
