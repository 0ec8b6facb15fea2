import { publish } from '../../base/diagnostics.js';
import { backoffMs, pause } from '../../base/backoff.js';
import { isBug, typed } from '../../base/errors.js';
import { failure, mayPass, permanentFailure } from './errors.js';
import type { S3Call } from './request.js';

/** Calls `attempt`, which is told its number from 1, until it succeeds. Fails only with a typed error. */
export async function withRetries<T>(call: S3Call, attempt: (number: number) => Promise<T>): Promise<T> {
  for (let number = 1; ; number++) {
    try {
      return await attempt(number);
    } catch (error) {
      await backOff(call, number, error);
    }
  }
}

/** Waits until the next attempt is due, or throws if there should be none. */
export async function backOff(call: S3Call, attempt: number, error: unknown): Promise<void> {
  const { location, action, signal } = call;
  signal?.throwIfAborted();
  const doing = `${action} in ${location}`;
  if (isBug(error)) throw typed(error, doing);
  const isLast = attempt >= call.maxAttempts;
  const permanent = permanentFailure(error, doing);
  if (permanent && (isLast || !mayPass(error))) throw permanent;
  if (isLast) {
    const attempts = attempt === 1 ? '1 attempt' : `${attempt} attempts`;
    throw failure('UNAVAILABLE', doing, error, `${attempts} failed; check the endpoint, or retry later`);
  }

  const delayMs = backoffMs(attempt);
  publish('keygroups:retry', { store: location, action, attempt, delayMs, error });
  await pause(delayMs, signal);
  signal?.throwIfAborted();
}
