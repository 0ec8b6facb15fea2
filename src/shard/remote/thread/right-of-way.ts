// Whole-file downloads can take all the CPU and bandwidth there is, so they pause while a caller waits. That
// holds across the restores of the thread: subtasks that open one after another would slow each other down.
let waiters = 0;
let clear: Promise<void> | undefined;
let letGo: (() => void) | undefined;

/** Resolves when background work may go on. */
export function wayClear(): Promise<void> | undefined {
  return clear;
}

/** Pauses background work until `work` has settled, or for `maxMs`: its store may be silent, and others not. */
export function makeWayFor(work: Promise<unknown>, maxMs: number): void {
  if (waiters++ === 0) clear = new Promise((resolve) => (letGo = resolve));
  let timer: NodeJS.Timeout;
  const timeout = new Promise((resolve) => (timer = setTimeout(resolve, maxMs)));
  void Promise.race([work.catch(() => {}), timeout]).then(() => {
    clearTimeout(timer);
    if (--waiters > 0) return;
    clear = undefined;
    letGo?.();
  });
}
