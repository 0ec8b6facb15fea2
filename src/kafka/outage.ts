import { backoffMs, retry } from '../base/waiting.js';
import { publish } from '../base/diagnostics.js';
import { hasCode, KeyGroupsError, typed } from '../base/errors.js';

export interface Task {
  /** Completes "Could not …". */
  readonly doing: string;
  /** A store or a local directory. */
  readonly where: string;
  readonly outageTimeoutMs: number;
}

/** A run of failures of one task, which is borne for a limited time. */
export class Outage {
  readonly #task: Task;
  #since: number | undefined;

  constructor(task: Task) {
    this.#task = task;
  }

  /** Reports a failure that is worth another try, and throws any other. */
  bear(failure: unknown, alsoPassing: readonly string[] = []): void {
    const { doing, where, outageTimeoutMs } = this.#task;
    const error = typed(failure, doing);
    this.#since ??= performance.now();
    const lasted = performance.now() - this.#since >= outageTimeoutMs;
    if (!hasCode(error, ...alsoPassing) && (lasted || !hasCode(error, 'UNAVAILABLE'))) throw error;
    publish('keygroups:background-error', { task: doing, where, error });
  }

  end(): void {
    this.#since = undefined;
  }
}

/** Tries until `attempt` succeeds, fails for good, or `signal` aborts. Codes in `alsoPassing` never end it. */
export function retrying<T>(
  task: Task,
  signal: AbortSignal,
  attempt: () => Promise<T>,
  alsoPassing?: readonly string[],
): Promise<T> {
  const outage = new Outage(task);
  const waitMsAfter = (error: unknown, failures: number): number => {
    outage.bear(error, alsoPassing);
    return backoffMs(failures);
  };
  return retry(() => attempt(), waitMsAfter, { signal });
}

/** A former owner can fence a producer, and so can a timeout. Only the store knows who owns the partition. */
export function retryIfFenced(cause: unknown): never {
  if (!hasCode(cause, 'FENCED')) throw cause;
  throw new KeyGroupsError('UNAVAILABLE', 'The producer was fenced; retry with a new one', { cause });
}
