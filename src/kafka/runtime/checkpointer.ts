import { LocalBackend } from '../../backend/backend.js';
import { Outage } from '../outage.js';
import { OffsetReporter } from './offset-reporter.js';
import type { OpenPartition } from './own-partition.js';
import type { Outbox } from './outbox.js';
import { announce, type Ownership, taskOf } from './ownership.js';
import type { Processor } from './processor.js';
import type { Sender } from './sender.js';
import { type Progress, sourceRecord } from './source-record.js';

export interface Checkpointed {
  readonly open: OpenPartition;
  readonly processor: Processor;
  readonly outbox: Outbox;
  readonly sender: Sender;
}

/** Checkpoints one open partition, between its messages, and only if something has changed. */
export class Checkpointer {
  readonly #owned: Ownership;
  readonly #parts: Checkpointed;
  readonly #onFailure: (error: unknown) => void;
  readonly #outage: Outage;
  readonly #offsets: OffsetReporter;
  readonly #timer: NodeJS.Timeout;
  /** The `#versionOf` what the store has. */
  #stored: string | undefined;
  /** Whether the last checkpoint was light, and when the last snapshot was begun. */
  #onlyLogged = false;
  #snapshotAt = performance.now();
  #requested = false;
  #finishing = false;
  #failed = false;
  #saving: Promise<void> | undefined;

  /** `onFailure` hears of a checkpoint that is not worth trying again, such as a fenced one. */
  constructor(owned: Ownership, parts: Checkpointed, onFailure: (error: unknown) => void) {
    this.#owned = owned;
    this.#parts = parts;
    this.#onFailure = onFailure;
    this.#outage = new Outage(taskOf(owned, 'checkpoint'));
    this.#offsets = new OffsetReporter(owned);
    const { isStored, progress } = parts.open;
    if (isStored) {
      this.#stored = this.#versionOf(progress);
      this.#offsets.report(progress.positions); // The last owner may have died before it did.
    }
    const { checkpointIntervalMs, changelog } = owned.settings;
    const intervalMs = Math.min(checkpointIntervalMs, changelog?.commitIntervalMs ?? Infinity);
    this.#timer = setInterval(() => this.request(), intervalMs);
    this.request(); // Records a new partition's source.
  }

  /** Starts a checkpoint after the running handler, unless one is in progress. */
  request(): void {
    if (this.#requested) return;
    this.#requested = true;
    this.#parts.processor.between(() => {
      this.#requested = false;
      if (this.#saving || this.#failed || this.#finishing) return;
      this.#saving = this.#saveInBackground().finally(() => (this.#saving = undefined));
    });
  }

  /** Takes a snapshot now, if the processor has stopped between two messages, and starts no more by itself. */
  async finish(): Promise<void> {
    this.#finishing = true;
    clearInterval(this.#timer);
    await this.#saving;
    if (this.#parts.processor.isBetween && !this.#failed) await this.#save(false);
  }

  /** Gives the offsets a moment to reach Kafka. */
  close(): Promise<void> {
    return this.#offsets.finish();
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
    const { open, processor, outbox, sender } = this.#parts;
    const { progress } = processor;
    outbox.seal();
    const { end } = outbox;
    if (this.#versionOf(progress) === this.#stored && (light || !this.#onlyLogged))
      return this.#offsets.report();

    const start = performance.now();
    const { settings, partition, partitionCount } = this.#owned;
    const source = sourceRecord({ group: settings.group, partition, partitionCount }, progress);
    this.#stored = undefined; // A checkpoint that fails may have been committed all the same.
    const committing = open.job.checkpoint([open.backend], { ...source, light });
    const version = this.#versionOf(progress); // The cut has changed it, by writing the rows that were waiting.
    const { snapshotId } = await committing;
    this.#stored = version;
    this.#onlyLogged = snapshotId !== undefined;
    if (!this.#onlyLogged) this.#snapshotAt = start;
    sender.release(end);
    this.#offsets.report(progress.positions);
    for (const { topic, offset } of progress.positions) announce(this.#owned, 'checkpointed', offset, topic);
  }

  /** Changes with each message and each write, the outbox's included. A range that is deleted is only a batch. */
  #versionOf({ positions }: Progress): string {
    const { counts, batches } = LocalBackend.keyspaceOf(this.#parts.open.backend);
    const inputs = positions.map(({ offset, leaderEpoch, topicId, partitioning }) =>
      [offset, leaderEpoch, topicId, partitioning?.keys, partitioning?.ruledOut].join('@'),
    );
    return [...inputs, counts.writes, batches].join();
  }
}
