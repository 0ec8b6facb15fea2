// Whole-file downloads can take all the CPU and bandwidth there is, so they pause while a caller waits. That
// holds across the restores of the thread: subtasks that open one after another would slow each other down.

/** The store that one restore waits for may be silent while that of another is not. */
const MAX_PAUSE_MS = 5000;

let waiters = 0;
let clear: Promise<void> | undefined;
let letGo: (() => void) | undefined;

/** Resolves when background work may go on. */
export function wayClear(): Promise<void> | undefined {
  return clear;
}

/** Pauses background work until `work` has settled. */
export function makeWayFor(work: Promise<unknown>): void {
  if (waiters++ === 0) clear = new Promise((resolve) => (letGo = resolve));
  let timer: NodeJS.Timeout;
  const timeout = new Promise((resolve) => (timer = setTimeout(resolve, MAX_PAUSE_MS)));
  void Promise.race([work.catch(() => {}), timeout]).then(() => {
    clearTimeout(timer);
    if (--waiters > 0) return;
    clear = undefined;
    letGo?.();
  });
}
