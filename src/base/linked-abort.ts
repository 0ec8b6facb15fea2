import { setMaxListeners } from 'node:events';
import { onAbort } from './abort.js';

/**
 * Runs `work` with a controller that also aborts when any of `sources` does, or when `work` ends. Unlike
 * `AbortSignal.any`, it leaves nothing behind on a source that lives long.
 */
export async function withLinkedAbort<T>(
  sources: readonly (AbortSignal | undefined)[],
  work: (controller: AbortController) => Promise<T>,
): Promise<T> {
  const controller = new AbortController();
  setMaxListeners(0, controller.signal);
  const unlinks = sources.map((source) => onAbort(source, () => controller.abort()));
  try {
    return await work(controller);
  } finally {
    for (const unlink of unlinks) unlink();
    controller.abort();
  }
}
