import { renameSync, symlinkSync } from 'node:fs';
import { KeyGroupsError } from 'keygroups';

/**
 * A second path to a directory store, which can be made to fail every read on every thread. It is a link, and during
 * an outage it leads to itself.
 */
export class StoreOutage {
  readonly path: string;
  /** How many calls have failed. */
  failures = 0;
  readonly #store: string;

  constructor(store: string) {
    this.#store = store;
    this.path = `${store}-link`;
    this.end();
  }

  begin(): void {
    this.#leadTo(this.path);
  }

  end(): void {
    this.#leadTo(this.#store);
  }

  /** Makes the call during an outage, and if it fails for that reason, makes it again afterwards. */
  during<T>(call: () => T, afterFailure?: () => void): T {
    this.begin();
    try {
      return call();
    } catch (error) {
      if (!isOutage(error)) throw error;
    } finally {
      this.end();
    }
    this.failures++;
    afterFailure?.();
    return this.after(call);
  }

  /** A read may still join a download that began during an outage. */
  after<T>(call: () => T): T {
    for (let attempt = 1; ; attempt++) {
      try {
        return call();
      } catch (error) {
        if (!isOutage(error) || attempt === 100) throw error;
      }
    }
  }

  #leadTo(target: string): void {
    symlinkSync(target, `${this.path}-next`);
    renameSync(`${this.path}-next`, this.path);
  }
}

/** Like `StoreOutage.after`, for a call that returns a promise. */
export function afterOutage(call: () => Promise<void>, attempts = 100): Promise<void> {
  return call().catch((error: unknown) => {
    if (!isOutage(error) || attempts === 1) throw error;
    return afterOutage(call, attempts - 1);
  });
}

function isOutage(error: unknown): boolean {
  return error instanceof KeyGroupsError && error.message.includes('ELOOP');
}
