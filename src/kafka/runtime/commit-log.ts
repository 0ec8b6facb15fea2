// How a partition with a changelog commits. One Kafka transaction holds the changed rows, the offsets and the output,
// and the store gets a snapshot now and then. State and output stay exact by these rules:
//
// 1. Each owner starts a chain of numbered commits, and sends none until the store has a snapshot that names the
//    chain. So the latest snapshot always says whether commits may follow it, and where they are.
// 2. A snapshot is committed only after the transaction of its cut. It never holds state whose output is unsent.
// 3. A new owner fences the store, then the chain's producer, and only then reads the commits (changelog/commits.ts).
// 4. A producer is used only if the store was still ours after it was opened. A later owner then fences it.
// 5. After a transaction fails, the changelog says whether it was committed. If not, the same one is sent again.
// 6. The last snapshot of a clean stop names no chain, and no transaction follows it.
// 7. A record's key is used again only after a later snapshot is committed. So compaction bounds the topic, and
//    cannot remove a commit that is still needed.
import { untilAborted } from '../../base/abort.js';
import { pause } from '../../base/waiting.js';
import { hasCode, KeyGroupsError } from '../../base/errors.js';
import { type Commit, encodeCommit, findCommits } from '../../changelog/commits.js';
import { OpenBatch } from '../../changelog/records.js';
import type { Changelog } from '../../changelog/types.js';
import type { CommitMark, HandleRecord } from '../../format/handle.js';
import { nonce } from '../../format/objects.js';
import type { StateCatalog } from '../../state/catalog.js';
import { commitLogId, commitRecord, kafkaChangelog, MAX_PART_BYTES } from '../changelog.js';
import type { KafkaOutput, KafkaProducer } from '../client/types.js';
import { Outage, retryIfFenced, retrying } from '../outage.js';
import type { CheckedRecord } from './emit.js';
import { producerIdOf, RecordWriter, routed } from './outbox.js';
import type { OpenPartition } from './own-partition.js';
import { type Ownership, taskOf } from './ownership.js';
import { sourceRecord } from './source-record.js';

/** This much brings the next commit forward. A transaction has to end in time under a quota, too. */
const COMMIT_BYTES = 2 ** 20;
/** Sets of keys, which are used in turn. Two would do; more keep the commits after some earlier snapshots. */
const KEY_SETS = 4;
/** More than a record's key and header, and the header of its batch. */
const RECORD_OVERHEAD_BYTES = 160;
const MARKER_POLL_MS = 2;

type Source = Pick<Commit, 'offsets' | 'meta'>;

/** A partition's part of a changelog topic, to read. It has a connection of its own, so idle inputs do not slow it. */
export function changelogOf({ settings, member, partition }: Ownership, topic: string): Changelog {
  const changelog = kafkaChangelog({ client: settings.client, topic, partition });
  const connect: Changelog['connect'] = (options) =>
    changelog.connect(options).catch(async (cause: unknown) => {
      // A broker that has just started knows no topics. Only a connection that has seen the topic can tell.
      if (!hasCode((cause as Error).cause, 'NOT_FOUND')) throw cause;
      await member.connection.partitionCount({ topic }).catch((error: unknown) => {
        throw hasCode(error, 'NOT_FOUND') ? cause : error;
      });
      throw new KeyGroupsError('UNAVAILABLE', `A broker does not know ${topic} yet; retry later`, { cause });
    });
  return { location: changelog.location, connect };
}

export class CommitLog {
  /** Resolves once the chain's first snapshot is committed. If it rejects, the partition has to be opened again. */
  readonly begun: Promise<void>;
  /** The snapshot in progress. It never rejects. */
  snapshotting: Promise<void> | undefined;
  readonly #owned: Ownership;
  readonly #open: OpenPartition;
  readonly #topic: string;
  readonly #signal: AbortSignal;
  readonly #onFailure: (error: unknown) => void;
  readonly #cut: () => StateCatalog;
  readonly #snapshotOutage: Outage;
  readonly #chain = nonce();
  #rows = new OpenBatch(Infinity);
  #output = new RecordWriter();
  /** Of the output in the running transaction. */
  #sendingBytes: number | undefined;
  /** The number of the next commit. */
  #next = 0;
  /** Where the chain stood at the latest snapshot's cut, whether or not that snapshot was committed. */
  #mark!: CommitMark;
  /** The `next` of the latest committed snapshot. */
  #stored = 0;
  #keys = { storeId: '', set: 0, index: 0 };
  #partBytes = MAX_PART_BYTES;
  #producer: KafkaProducer | undefined;
  #snapshotAt = performance.now();

  /**
   * Make it before anything changes the restored state. `signal` ends its transactions, and `onFailure` hears of a
   * snapshot in the background that is not worth trying again.
   */
  constructor(
    owned: Ownership,
    open: OpenPartition,
    signal: AbortSignal,
    onFailure: (error: unknown) => void,
  ) {
    this.#owned = owned;
    this.#open = open;
    this.#topic = owned.settings.changelog!.topic;
    this.#signal = signal;
    this.#onFailure = onFailure;
    this.#snapshotOutage = new Outage(taskOf(owned, 'checkpoint'));
    this.#cut = open.backend.logTo({ add: (key, value) => this.#rows.add(key, value) });
    this.begun = this.#begin();
  }

  get isFull(): boolean {
    return this.#rows.bytes + this.#output.length >= COMMIT_BYTES;
  }

  /** Whether a transaction was begun, and is not known to be committed. */
  get isUnfinished(): boolean {
    return this.#sendingBytes !== undefined;
  }

  get hasNewOutput(): boolean {
    return this.#output.length > 0;
  }

  get unsentBytes(): number {
    return this.#output.length + (this.#sendingBytes ?? 0);
  }

  /** Makes a snapshot due. */
  hurrySnapshot(): void {
    this.#snapshotAt = -Infinity;
  }

  add(record: CheckedRecord): void {
    this.#output.write(record);
  }

  /**
   * Cuts before it returns its promise, and commits the cut if anything `hasChanged`. A snapshot that is due goes on in
   * the background. Make one call at a time, and none after one has failed or was the `last`, which must wait for `snapshotting`.
   */
  async commit(source: Source, { hasChanged, last }: { hasChanged: boolean; last: boolean }): Promise<void> {
    const isDue =
      !this.snapshotting &&
      (hasChanged || this.#stored < this.#next) &&
      performance.now() - this.#snapshotAt >= this.#owned.settings.checkpointIntervalMs;
    const sent = hasChanged ? this.#send({ ...source, ...this.#cut() }) : this.begun;
    if (last)
      return this.#snapshot(
        source,
        sent.then(() => undefined),
      );
    if (!isDue) return sent;

    const marked = sent.then(() => this.#markEnd());
    const storing = this.#snapshot(source, marked).then(
      () => this.#snapshotOutage.end(),
      // The caller hears of a transaction that failed.
      (error: unknown) =>
        marked.then(
          () => this.#snapshotOutage.bear(error, ['SUPERSEDED']),
          () => {},
        ),
    );
    this.snapshotting = storing.catch(this.#onFailure).finally(() => (this.snapshotting = undefined));
    await marked;
  }

  async #begin(): Promise<void> {
    const { settings, partition, partitionCount } = this.#owned;
    const source = sourceRecord({ group: settings.group, partition, partitionCount }, this.#open.progress);
    const begun = this.#snapshot(source, this.#markEnd());
    this.snapshotting = begun.catch(() => {}).finally(() => (this.snapshotting = undefined));
    await begun;
  }

  /** Cuts at once, and commits the snapshot when it is known what follows it. */
  async #snapshot(source: Source, following: Promise<CommitMark | undefined>): Promise<void> {
    const { job, backend } = this.#open;
    this.#snapshotAt = performance.now();
    following.catch(() => {}); // It is awaited below, after the upload.
    const checkpointId = job.nextCheckpointId();
    const uploading = backend.snapshot({ ...source, checkpointId }) as Promise<HandleRecord>;
    const handle = await uploading.finally(() => following);
    const commits = await following;
    await job.commit([{ ...handle, ...(commits && { commits }) }]);
    backend.confirm(checkpointId);
    this.#keys.storeId = handle.storeId!;
    this.#stored = commits?.next ?? this.#next;
  }

  /** Call it between two transactions. The offset is past the last one's marker, so retention up to it loses nothing. */
  async #markEnd(): Promise<CommitMark> {
    const { member, partition } = this.#owned;
    const [topic, signal] = [this.#topic, this.#signal];
    const find = async (): Promise<Pick<CommitMark, 'log' | 'offset'>> => {
      const { batchBytes } = await member.outputs.lookUp(topic);
      this.#partBytes = Math.min(MAX_PART_BYTES, batchBytes - RECORD_OVERHEAD_BYTES);
      const log = await commitLogId(member.connection, { topic, partition });
      let bounds = await member.connection.bounds({ topic, partition });
      for (const { highWatermark } = bounds; bounds.end < highWatermark && !signal.aborted;) {
        await pause(MARKER_POLL_MS, signal);
        bounds = await member.connection.bounds({ topic, partition });
      }
      return { log, offset: Number(bounds.end) };
    };
    const place = await this.#retrying(() => untilAborted(find(), signal));
    // The records in the next set of keys are from before an earlier snapshot. If the last one failed, a set that
    // is still needed would come up in the end.
    if (this.#mark?.next === this.#stored)
      this.#keys = { ...this.#keys, set: (this.#keys.set + 1) % KEY_SETS, index: 0 };
    const producerId = producerIdOf(this.#owned);
    return (this.#mark = { ...place, topic, producerId, chain: this.#chain, next: this.#next });
  }

  /** Takes the rows and the output before it returns its promise. */
  async #send(commit: Commit): Promise<void> {
    const [rows, output] = [this.#rows.take(), this.#output.take()];
    [this.#rows, this.#output] = [new OpenBatch(Infinity), new RecordWriter()];
    this.#sendingBytes = output.records.length;
    await this.begun;

    const at = { topic: this.#topic, partition: this.#owned.partition };
    const { storeId, set } = this.#keys;
    const parts = encodeCommit({ chain: this.#chain, next: this.#next }, commit, rows, this.#partBytes).map(
      (part): KafkaOutput => ({ ...at, ...commitRecord(`${storeId}.${set}.${this.#keys.index++}`, part) }),
    );
    let isInDoubt = false;
    await this.#retrying(async () => {
      if (isInDoubt && (await this.#wasCommitted())) return;
      isInDoubt = false;
      const records = (await routed(this.#owned, [output], this.#signal)).concat(parts);
      const producer = this.#producer ?? (await this.#openProducer());
      this.#producer = undefined; // A producer whose send has failed is spent.
      isInDoubt = true;
      await untilAborted(producer.send(records), this.#signal).catch(retryIfFenced);
      this.#producer = producer;
    });
    this.#next++;
    this.#sendingBytes = undefined;
  }

  async #wasCommitted(): Promise<boolean> {
    const signal = this.#signal;
    await this.#open.assertNotFenced(signal); // Or the search would fence the new owner's producer for nothing.
    const { through } = await findCommits(this.#mark, changelogOf(this.#owned, this.#topic), {
      fence: true,
      signal,
    });
    return through.next > this.#next;
  }

  async #openProducer(): Promise<KafkaProducer> {
    const { member, settings, partition } = this.#owned;
    const opening = member.connection.producer({
      id: this.#mark.producerId,
      topic: settings.topic,
      partition,
    });
    const producer = await untilAborted(opening, this.#signal).catch(retryIfFenced);
    await this.#open.assertNotFenced(this.#signal);
    return producer;
  }

  #retrying<T>(attempt: () => Promise<T>): Promise<T> {
    return retrying(taskOf(this.#owned, 'commit'), this.#signal, attempt);
  }
}
