import { hasCode } from '../../base/errors.js';
import { Outage } from '../outage.js';
import { within } from '../../base/waiting.js';
import type { CommitLog } from './commit-log.js';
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
  /** With it, a checkpoint is a commit to the changelog, and the outbox stays empty. */
  readonly log: CommitLog | undefined;
}

/** This far behind, output is late anyway, and what matters is to catch up. */
const BACKLOG_MESSAGES = 10_000;
/** Longer transactions write a key that changes often fewer times. */
const BACKLOG_COMMIT_MS = 3000;
/** On a busy host, snapshots would follow each other without a break. They get a tenth of the time, up to this wait. */
const BACKLOG_SNAPSHOT_MS = 10_000;
const BACKLOG_WAIT_FACTOR = 10;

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
  /** The `#versionOf` what is committed. */
  #stored: string | undefined;
  /** Under a backlog, the interval starts no checkpoint before this `performance.now()`. */
  #backlogDueAt = -Infinity;
  #requested = false;
  #closed = false;
  /** After a failure, and after the last commit to a changelog. */
  #isOver = false;
  #saving: Promise<void> | undefined;

  /** `onFailure` hears of a checkpoint that is not worth trying again, such as a fenced one. */
  constructor(owned: Ownership, parts: Checkpointed, onFailure: (error: unknown) => void) {
    this.#owned = owned;
    this.#parts = parts;
    this.#onFailure = onFailure;
    this.#outage = new Outage(taskOf(owned, 'checkpoint'));
    this.#offsets = new OffsetReporter(owned);
    const { isStored, progress } = parts.open;
    if (isStored && !parts.log) {
      this.#stored = this.#versionOf(progress);
      this.#offsets.report(progress.positions); // The last owner may have died before it did.
    }
    const { checkpointIntervalMs, changelog } = owned.settings;
    const intervalMs = Math.min(checkpointIntervalMs, changelog?.commitIntervalMs ?? Infinity);
    this.#timer = setInterval(() => {
      const isDue = !this.#saving && performance.now() >= this.#backlogDueAt;
      if (isDue || parts.processor.lag <= BACKLOG_MESSAGES) this.request();
    }, intervalMs);
    parts.log?.begun.catch((error: unknown) => {
      this.#isOver = true;
      // The state has moved on from what that snapshot has to hold, so the partition is opened again.
      if (hasCode(error, 'UNAVAILABLE', 'SUPERSEDED')) parts.processor.onFailure(error);
      else onFailure(error);
    });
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
      if (this.#saving || this.#isOver || this.#closed) return;
      this.#saving = this.#saveInBackground().finally(() => (this.#saving = undefined));
    });
  }

  /** Call it between messages. It resolves once the changelog's next commit has room for more. */
  async room(): Promise<void> {
    while (this.#parts.log?.isFull && this.#canSave) {
      await this.#saving;
      this.request();
    }
  }

  /** Takes a snapshot soon, while the processing goes on. It never rejects, and may never resolve once that stops. */
  async snapshot(): Promise<void> {
    await this.#idle();
    this.#parts.log?.hurrySnapshot();
    this.request();
    await new Promise<void>((resolve) => this.#parts.processor.between(() => resolve(this.#saving)));
    await this.#parts.log?.snapshotting;
  }

  /** Takes a snapshot now, if the processor has stopped between two messages, and ends the intervals. */
  async finish(): Promise<void> {
    const { log } = this.#parts;
    clearInterval(this.#timer);
    while (this.#saving || log?.snapshotting) await this.#idle();
    if (!this.#canSave) return;
    if (log) this.#isOver = true;
    const saving = this.#save(true);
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
    await this.#idle();
    await this.#offsets.finish();
  }

  async #idle(): Promise<void> {
    await this.#saving;
    await this.#parts.log?.snapshotting;
  }

  get #canSave(): boolean {
    return this.#parts.processor.isBetween && !this.#isOver && !this.#closed;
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
    const saving = this.#save(false);
    try {
      // A commit to the changelog has had its tries, and no later one can do without it.
      if (this.#parts.log) return await saving;
      await saving.then(
        () => this.#outage.end(),
        (error: unknown) => this.#outage.bear(error, ['SUPERSEDED']),
      );
    } catch (error) {
      this.#isOver = true;
      this.#onFailure(error);
      this.#parts.outbox.changed.notify(); // A stop may be waiting for output that this would have released.
    }
  }

  /** The cut is made before this returns its promise. */
  async #save(last: boolean): Promise<void> {
    const { open, processor, outbox, sender, log } = this.#parts;
    const { progress } = processor;
    outbox.seal();
    const { end, heldFrom } = outbox;
    const hasChanged = this.#versionOf(progress) !== this.#stored || log?.hasNewOutput === true;
    if (!hasChanged) this.#offsets.report();
    if (!hasChanged && !log) return;

    const { settings, partition, partitionCount } = this.#owned;
    const source = sourceRecord({ group: settings.group, partition, partitionCount }, progress);
    const cutAt = performance.now();
    this.#stored = undefined; // A checkpoint that fails may have been committed all the same.
    const committing =
      log?.commit(source, { hasChanged, last }) ?? open.job.checkpoint([open.backend], source);
    const version = this.#versionOf(progress); // The cut has changed it, by writing the rows that were waiting.
    await committing;
    this.#stored = version;
    if (!hasChanged) return;
    this.committedAt = Date.now();
    const snapshotMs = Math.min(BACKLOG_SNAPSHOT_MS, BACKLOG_WAIT_FACTOR * (performance.now() - cutAt));
    this.#backlogDueAt = cutAt + (log ? BACKLOG_COMMIT_MS : snapshotMs);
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
  /** By topic, the offsets that are committed, and that the group does not have. */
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
