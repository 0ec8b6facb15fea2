/** A stack of steps that release what was acquired. Node 20 has no `AsyncDisposableStack`. */
export class Cleanup {
  readonly #steps = new Set<() => Promise<void>>();

  /** Adds a step. Calling the returned function runs it early, and `run` then skips it. */
  defer(step: () => unknown): () => Promise<void> {
    const once = async (): Promise<void> => {
      if (this.#steps.delete(once)) await step();
    };
    this.#steps.add(once);
    return once;
  }

  /** Runs the steps, newest first. One that fails does not stop the others; the first failure is thrown last. */
  async run(): Promise<void> {
    const failures: unknown[] = [];
    for (const step of [...this.#steps].reverse()) await step().catch((error) => failures.push(error));
    if (failures.length > 0) throw failures[0];
  }
}
