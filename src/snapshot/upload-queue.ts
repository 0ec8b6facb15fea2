import { KeyGroupsError } from '../base/errors.js';
import { type Cut, filesIn } from '../files/cut.js';

/** Two, so that one snapshot that hangs holds up no other. The rest wait, and reuse what these uploaded. */
const UPLOADING = 2;
const MAX_WAITING = 100;
/** Waiting snapshots may keep as many bytes of outdated files as the newest has in all, and at least this. */
const MIN_OUTDATED_BYTES = 8 * 2 ** 20;

interface Waiting {
  readonly checkpointId: number;
  readonly cuts: readonly Cut[];
  /** Ends the wait, with a turn or with an error. */
  leave(failure?: { error: unknown }): void;
}

/** Gives snapshots their turns to upload, in order. When too much waits, the oldest gives way. */
export class UploadQueue {
  readonly #waiting: Waiting[] = [];
  #uploading = 0;

  async inTurn<T>(
    snapshot: Pick<Waiting, 'checkpointId' | 'cuts'>,
    signal: AbortSignal | undefined,
    upload: () => Promise<T>,
  ): Promise<T> {
    if (this.#uploading < UPLOADING) this.#uploading++;
    else await this.#wait(snapshot, signal);
    try {
      return await upload();
    } finally {
      if (this.#waiting[0]) this.#waiting[0].leave();
      else this.#uploading--;
    }
  }

  #wait(snapshot: Pick<Waiting, 'checkpointId' | 'cuts'>, signal: AbortSignal | undefined): Promise<void> {
    signal?.throwIfAborted();
    return new Promise((resolve, reject) => {
      const abort = (): void => waiting.leave({ error: signal?.reason });
      const waiting: Waiting = {
        ...snapshot,
        leave: (failure) => {
          this.#waiting.splice(this.#waiting.indexOf(waiting), 1);
          signal?.removeEventListener('abort', abort);
          if (failure) reject(failure.error);
          else resolve();
        },
      };
      signal?.addEventListener('abort', abort);
      this.#waiting.push(waiting);
      queueMicrotask(() => this.#shed()); // After the barrier.
    });
  }

  #shed(): void {
    while (this.#waiting.length > MAX_WAITING || keepTooMuch(this.#waiting)) {
      const oldest = this.#waiting[0]!;
      const message = `The store is too far behind, so snapshot ${oldest.checkpointId} gave way to later ones; wait for those`;
      oldest.leave({ error: new KeyGroupsError('SUPERSEDED', message) });
    }
  }
}

function keepTooMuch(waiting: readonly Waiting[]): boolean {
  const bytesOf = (snapshots: readonly Waiting[]): number =>
    [...filesIn(snapshots.flatMap(({ cuts }) => cuts)).values()].reduce((sum, size) => sum + size, 0);
  const newest = bytesOf(waiting.slice(-1));
  return bytesOf(waiting) - newest > Math.max(newest, MIN_OUTDATED_BYTES);
}
