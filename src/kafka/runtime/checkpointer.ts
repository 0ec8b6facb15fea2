import { publish } from '../../base/diagnostics.js';
import { typed } from '../../base/errors.js';
import type { OpenPartition } from './open-partition.js';
import { Outage } from '../outage.js';
import { announce, type Ownership, taskOf } from './ownership.js';
import { sourceRecord } from './source-record.js';

/**
 * Checkpoints one open partition. It holds the offset, and cuts only where state and offset agree: never
 * between `beginMessage` and `advance`. A handler that throws never reaches `advance`, so nothing is cut again.
 */
export class Checkpointer {
  readonly #owned: Ownership;
  readonly #open: OpenPartition;
  readonly #onFailure: (error: unknown) => void;
  readonly #outage: Outage;
  readonly #timer: NodeJS.Timeout;
  #offset: bigint;
  #inMessage = false;
  #changed: boolean;
  /** Whether the last checkpoint was light, and when the last snapshot was begun. */
  #onlyLogged = false;
  #snapshotAt = performance.now();
  #due = false;
  #failed = false;
  #saving: Promise<void> | undefined;
  /** An offset that the store has and Kafka has not. */
  #unreported: bigint | undefined;

  /** `onFailure` hears of a checkpoint that is not worth trying again, such as a fenced one. */
  constructor(owned: Ownership, open: OpenPartition, onFailure: (error: unknown) => void) {
    this.#owned = owned;
    this.#open = open;
    this.#onFailure = onFailure;
    this.#outage = new Outage(taskOf(owned, 'checkpoint'));
    this.#offset = open.offset;
    this.#changed = !open.isStored;
    this.#unreported = open.isStored ? open.offset : undefined;
    const { checkpointIntervalMs, changelog } = owned.settings;
    const intervalMs = Math.min(checkpointIntervalMs, changelog?.commitIntervalMs ?? Infinity);
    this.#timer = setInterval(() => this.#request(), intervalMs);
    this.#request(); // Records a new partition's source, or an offset that the last owner died before reporting.
  }

  beginMessage(): void {
    this.#inMessage = true;
  }

  /** The state now reflects everything before `offset`. */
  advance(offset: bigint): void {
    this.#changed ||= offset !== this.#offset;
    this.#offset = offset;
    this.#inMessage = false;
    if (this.#due) this.#request();
  }

  /** Waits for the checkpoint in progress, and takes a last snapshot. Call it once no handler is running. */
  async finish(): Promise<void> {
    clearInterval(this.#timer);
    await this.#saving;
    if (!this.#inMessage && !this.#failed) await this.#save(false);
  }

  #request(): void {
    this.#due = this.#inMessage;
    if (this.#inMessage || this.#saving || this.#failed) return;
    this.#saving = this.#saveInBackground().finally(() => (this.#saving = undefined));
  }

  async #saveInBackground(): Promise<void> {
    const { checkpointIntervalMs, changelog } = this.#owned.settings;
    const light = changelog !== undefined && performance.now() - this.#snapshotAt < checkpointIntervalMs;
    try {
      await this.#save(light).then(
        () => this.#outage.end(),
        (error: unknown) => this.#outage.bear(error, ['SUPERSEDED']),
      );
    } catch (error) {
      this.#failed = true;
      this.#onFailure(error);
    }
  }

  /** The cut is made before this returns its promise. */
  async #save(light: boolean): Promise<void> {
    if (this.#changed || (this.#onlyLogged && !light)) {
      const { job, backend } = this.#open;
      const offset = this.#offset;
      this.#changed = false;
      try {
        const start = performance.now();
        const { snapshotId } = await job.checkpoint([backend], {
          ...sourceRecord(this.#owned, offset),
          light,
        });
        this.#onlyLogged = snapshotId !== undefined;
        if (!this.#onlyLogged) this.#snapshotAt = start;
      } catch (error) {
        this.#changed = true;
        throw error;
      }
      this.#unreported = offset;
      announce(this.#owned, 'checkpointed', offset);
    }
    await this.#report();
  }

  /** Kafka's copy of the offset is only for lag monitoring, so a failure waits for the next interval. */
  async #report(): Promise<void> {
    if (this.#unreported === undefined) return;
    try {
      await this.#owned.assignment.commit(this.#owned.partition, this.#unreported);
      this.#unreported = undefined;
    } catch (error) {
      const { doing, where } = taskOf(this.#owned, 'commit the offset of');
      publish('keygroups:background-error', { task: doing, where, error: typed(error, doing) });
    }
  }
}
