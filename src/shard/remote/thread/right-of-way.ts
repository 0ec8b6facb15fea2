/** Bulk downloads can take all the CPU and bandwidth there is, so they pause while a caller waits. */
export class RightOfWay {
  #waiters = 0;
  #clear: Promise<void> | undefined;
  #letGo: (() => void) | undefined;

  /** Resolves when bulk work may go on. */
  get clear(): Promise<void> | undefined {
    return this.#clear;
  }

  async during<T>(work: Promise<T>): Promise<T> {
    if (this.#waiters++ === 0) this.#clear = new Promise((resolve) => (this.#letGo = resolve));
    try {
      return await work;
    } finally {
      if (--this.#waiters === 0) {
        this.#clear = undefined;
        this.#letGo?.();
      }
    }
  }
}
