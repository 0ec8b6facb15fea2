import { publish } from '../../base/diagnostics.js';
import { untilAborted } from '../../base/abort.js';
import { failure, permanentFailure } from './errors.js';
import type { S3Call } from './request.js';

const FIRST_DELAY_MS = 100;
const MAX_DELAY_MS = 10_000;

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
  const permanent = permanentFailure(error, doing);
  if (permanent) throw permanent;
  if (attempt >= call.maxAttempts) {
    const attempts = attempt === 1 ? '1 attempt' : `${attempt} attempts`;
    throw failure('UNAVAILABLE', doing, error, `${attempts} failed; check the endpoint, or retry later`);
  }

  const ceilingMs = Math.min(FIRST_DELAY_MS * 2 ** (attempt - 1), MAX_DELAY_MS);
  const delayMs = Math.round((ceilingMs * (1 + Math.random())) / 2);
  publish('keygroups:retry', { store: location, action, attempt, delayMs, error });
  let timer: NodeJS.Timeout | undefined;
  try {
    await untilAborted(new Promise((resolve) => (timer = setTimeout(resolve, delayMs))), signal);
  } finally {
    clearTimeout(timer);
  }
}
