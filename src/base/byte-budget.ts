import { onAbort } from './abort.js';

/** Bounds the bytes that are held at once. Requests are served in the order they came. */
export class ByteBudget {
  readonly #limitBytes: number;
  readonly #waiting = new Set<{ bytes: number; grant: () => void }>();
  #usedBytes = 0;

  constructor(limitBytes: number) {
    this.#limitBytes = limitBytes;
  }

  /** Resolves to the function that gives the bytes back. A request above the limit is served alone. */
  take(bytes: number, signal: AbortSignal | undefined): Promise<() => void> {
    return new Promise((resolve, reject) => {
      const grant = (): void => {
        stopWatching();
        resolve(() => {
          this.#usedBytes -= bytes;
          this.#serve();
        });
      };
      const request = { bytes, grant };
      this.#waiting.add(request);
      const stopWatching = onAbort(signal, () => {
        this.#waiting.delete(request);
        reject(signal?.reason);
        this.#serve();
      });
      this.#serve();
    });
  }

  #serve(): void {
    for (const request of this.#waiting) {
      if (this.#usedBytes > 0 && this.#usedBytes + request.bytes > this.#limitBytes) return;
      this.#waiting.delete(request);
      this.#usedBytes += request.bytes;
      request.grant();
    }
  }
}
