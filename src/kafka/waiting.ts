/** Wakes whoever waits for something to change. A waiter looks at the thing itself, and waits again. */
export class Bell {
  #next: Promise<void> | undefined;
  #wake: (() => void) | undefined;

  next(): Promise<void> {
    return (this.#next ??= new Promise((resolve) => (this.#wake = resolve)));
  }

  readonly ring = (): void => {
    this.#wake?.();
    this.#next = this.#wake = undefined;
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
