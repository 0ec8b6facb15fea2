// Calling code that a user wrote. It may throw anything, ignore its signal, or be async where nothing waits for it.
import { isPromise } from 'node:util/types';
import { untilAborted } from './abort.js';
import { publish } from './diagnostics.js';
import { foreign, KeyGroupsError, messageOf, typed } from './errors.js';

/**
 * Calls a method of a user's store, changelog or client. It fails only with a typed error, which never blames
 * keygroups, and stops on abort even if the method does not. `doing` completes "Could not …".
 */
export async function callUser<T>(
  doing: string,
  signal: AbortSignal | undefined,
  call: () => T,
): Promise<Awaited<T>> {
  try {
    signal?.throwIfAborted();
    return await untilAborted(call(), signal);
  } catch (error) {
    throw typed(foreign(error), doing, signal);
  }
}

/**
 * Calls a listener such as `onProgress`, whose result nothing waits for. If it throws, the call that it listens to
 * fails. If it rejects, that call may be over, so this is a background error. `where` is a store or a local directory.
 */
export function notifyUser(name: string, where: string, call: () => unknown): void {
  const blame = (cause: unknown): KeyGroupsError =>
    new KeyGroupsError('INVALID', `${name} threw: ${messageOf(cause)}; fix the callback`, { cause });
  try {
    const result = call();
    if (!isPromise(result)) return;
    result.catch((cause: unknown) =>
      publish('keygroups:background-error', { task: `call ${name}`, where, error: blame(cause) }),
    );
  } catch (cause) {
    throw blame(cause);
  }
}

/**
 * Call it on what a user's function returned, before refusing that. The function may be async by mistake, and since
 * the user never sees its promise, a rejection would end the process.
 */
export function ignoreRejection(result: unknown): void {
  if (isPromise(result)) result.catch(() => {});
}
