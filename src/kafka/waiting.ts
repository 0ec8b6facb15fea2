/** Wakes whoever waits for something to change. A waiter looks at the thing itself, and waits again. */
export class Notifier {
  #next: Promise<void> | undefined;
  #resolve: (() => void) | undefined;

  next(): Promise<void> {
    return (this.#next ??= new Promise((resolve) => (this.#resolve = resolve)));
  }

  readonly notify = (): void => {
    this.#resolve?.();
    this.#next = this.#resolve = undefined;
  };
}

/** Whether `work` resolves in time. It goes on either way. */
export async function within(ms: number, work: Promise<unknown>): Promise<boolean> {
  let timer: NodeJS.Timeout | undefined;
  const late = new Promise<boolean>((resolve) => (timer = setTimeout(resolve, Math.max(0, ms), false)));
  try {
    return await Promise.race([work.then(() => true), late]);
  } finally {
    clearTimeout(timer);
  }
}
