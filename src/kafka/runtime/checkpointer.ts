import { Outage } from '../outage.js';
import { within } from '../waiting.js';
import type { OpenPartition } from './own-partition.js';
import type { Outbox, Sender } from './outbox.js';
import { announce, type Ownership, taskOf, tolerate } from './ownership.js';
import type { Processor } from './processor.js';
import { type Progress, sourceRecord, type Position } from './source-record.js';

export interface Checkpointed {
  readonly open: OpenPartition;
  readonly processor: Processor;
  readonly outbox: Outbox;
  readonly sender: Sender;
}

/** Checkpoints one open partition, between its messages, and only if something has changed. */
export class Checkpointer {
  /** The `Date.now()` of its last commit. */
  committedAt: number | undefined;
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
  #closed = false;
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
    void this.#releaseHeldOutput();
  }

  get isSaving(): boolean {
    return this.#requested || this.#saving !== undefined;
  }

  /** Starts a checkpoint after the running handler, unless one is in progress. */
  request(): void {
    if (this.#requested) return;
    this.#requested = true;
    this.#parts.processor.between(() => {
      this.#requested = false;
      if (this.#saving || this.#failed || this.#closed) return;
      this.#saving = this.#saveInBackground().finally(() => (this.#saving = undefined));
    });
  }

  /** Takes a snapshot soon, while the processing goes on. It never rejects, and may never resolve once that stops. */
  async snapshot(): Promise<void> {
    while (this.#saving) await this.#saving;
    this.#snapshotAt = -Infinity;
    this.request();
    await new Promise<void>((resolve) => this.#parts.processor.between(() => resolve(this.#saving)));
  }

  /** Takes a snapshot now, if the processor has stopped between two messages, and ends the intervals. */
  async finish(): Promise<void> {
    clearInterval(this.#timer);
    while (this.#saving) await this.#saving;
    if (!this.#canSave) return;
    const saving = this.#save(false);
    this.#saving = saving.catch(() => {}).finally(() => (this.#saving = undefined));
    await saving;
  }

  /** Resolves once all output that is committed has been sent, but for any that no checkpoint can release. */
  outputSent(): Promise<void> {
    const { outbox, sender } = this.#parts;
    return sender.until(() => outbox.start >= (this.#canSave ? sender.committed : sender.released));
  }

  /** Gives the offsets a moment to reach Kafka. */
  async close(): Promise<void> {
    this.#closed = true;
    await this.#saving;
    await this.#offsets.finish();
  }

  get #canSave(): boolean {
    return this.#parts.processor.isBetween && !this.#failed;
  }

  /** Output that was still held back at its checkpoint should not have to wait for another interval. */
  async #releaseHeldOutput(): Promise<void> {
    const { outbox, sender } = this.#parts;
    while (!this.#closed) {
      await sender.until(() => sender.released < sender.committed && outbox.heldFrom === undefined);
      while (this.#saving) await this.#saving;
      this.request();
      await outbox.changed.next();
    }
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
      this.#parts.outbox.changed.ring(); // A stop may be waiting for output that this would have released.
    }
  }

  /** The cut is made before this returns its promise. */
  async #save(light: boolean): Promise<void> {
    const { open, processor, outbox, sender } = this.#parts;
    const { progress } = processor;
    outbox.seal();
    const { end, heldFrom } = outbox;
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
    this.committedAt = Date.now();
    this.#onlyLogged = snapshotId !== undefined;
    if (!this.#onlyLogged) this.#snapshotAt = start;
    sender.release({ end, heldFrom });
    this.#offsets.report(progress.positions);
    for (const { topic, offset } of progress.positions) announce(this.#owned, 'checkpointed', offset, topic);
  }

  /** Changes with each message and each write, the outbox's included. */
  #versionOf({ positions }: Progress): string {
    const inputs = positions.map(({ offset, leaderEpoch, topicId, partitioning }) =>
      [offset, leaderEpoch, topicId, partitioning?.keys, partitioning?.ruledOut].join('@'),
    );
    return [...inputs, this.#parts.open.backend.version].join();
  }
}

const LAST_REPORT_WAIT_MS = 2000;

/** Commits checkpointed offsets to Kafka. That copy is only for lag monitoring, so nothing waits long for it. */
class OffsetReporter {
  readonly #owned: Ownership;
  /** By topic, the offsets that the store has and Kafka has not. */
  readonly #unreported = new Map<string, bigint>();
  #reporting: Promise<void> | undefined;

  constructor(owned: Ownership) {
    this.#owned = owned;
  }

  /** Also tries again whatever has failed before. */
  report(positions: readonly Position[] = []): void {
    for (const { topic, offset } of positions) this.#unreported.set(topic, offset);
    if (this.#unreported.size > 0) this.#reporting ??= this.#commitAll();
  }

  async finish(): Promise<void> {
    this.report();
    if (this.#reporting) await within(LAST_REPORT_WAIT_MS, this.#reporting);
    this.#unreported.clear();
  }

  async #commitAll(): Promise<void> {
    const { member, partition } = this.#owned;
    try {
      for (let next; (next = [...this.#unreported][0]);) {
        const [topic, offset] = next;
        await member.assignment.commit(partition, offset, topic);
        // A newer offset goes to the back, so that a busy topic does not keep the others waiting.
        const latest = this.#unreported.get(topic) ?? offset;
        this.#unreported.delete(topic);
        if (latest !== offset) this.#unreported.set(topic, latest);
      }
    } catch (error) {
      tolerate(taskOf(this.#owned, 'commit the offset of'), error);
    }
    this.#reporting = undefined;
  }
}
