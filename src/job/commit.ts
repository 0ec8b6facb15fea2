// Makes a checkpoint of handles, or says why they are not one, and publishes it.
import { Readable } from 'node:stream';
import pLimit from 'p-limit';
import { describe, hasCode, invalid, KeyGroupsError } from '../base/errors.js';
import {
  coverageFault,
  encodeCheckpoint,
  isSnapshot,
  marksOf,
  mergeOffsets,
  summarize,
  withEachOffsetOnce,
  type CheckpointRecord,
} from '../format/checkpoint.js';
import {
  isLight,
  lowestOffsets,
  objectsOf,
  parseHandle,
  sumOfSizes,
  type HandleRecord,
} from '../format/handle.js';
import { findCheckpoint, readCheckpointRecord, retains, type Head } from '../format/head.js';
import { formatRange, joinRanges, type KeyGroupRange, subtract } from '../format/key-groups.js';
import { Liveness } from '../format/liveness.js';
import { checkpointName, FORMAT, FORMAT_WITH_GAPS, IDS_PER_EPOCH } from '../format/objects.js';
import type { Handle } from '../format/types.js';
import type { ObjectStore } from '../store/object-store.js';
import { fenced, publishHead } from './fencing.js';

/** Sorts the handles by operator and range, so that a retry in another order makes the same checkpoint. */
export function assembleCheckpoint(given: readonly Handle[], job: Head, location: string): CheckpointRecord {
  if (!Array.isArray(given) || given.length === 0)
    throw invalid('commit takes an array of handles, one per backend');
  const handles = Array.from(given, parseHandle);
  const ids = new Set(handles.map((handle) => handle.checkpointId));
  if (ids.size > 1)
    throw invalid(`The handles are for checkpoints ${[...ids].join(', ')}; snapshot all under one id`);
  if (handles.some((handle) => handle.storeId !== job.storeId)) {
    throw invalid(`A handle was not uploaded to ${location}; give the backends the job's store`);
  }
  if (new Set(handles.map(isLight)).size > 1)
    throw invalid('Only some of the handles are light; pass the same `light` to every backend');
  checkCoverage(handles, job);
  checkKinds(handles);
  // A handle that owns nothing is left out. The offsets that were given to its backend still count.
  const own = withEachOffsetOnce(handles).map((handle, at) => {
    const subtask = handles.slice(0, at).filter(({ operator }) => operator === handle.operator).length;
    return { handle, subtask, order: job.operators.indexOf(handle.operator) };
  });
  const owners = own.filter(({ handle }) => handle.ranges.length > 0);
  owners.sort((a, b) => a.order - b.order || a.handle.range.start - b.handle.range.start);
  for (const { handle } of own)
    if (handle.ranges.length === 0) owners[0]!.handle.offsets.push(...handle.offsets);
  const isInOrder = owners.every(
    ({ subtask, order }, at) =>
      subtask === (owners[at - 1]?.order === order ? owners[at - 1]!.subtask + 1 : 0),
  );
  return {
    format: owners.some(({ handle }) => handle.ranges.length > 1 || handle.commits)
      ? FORMAT_WITH_GAPS
      : FORMAT,
    storeId: job.storeId,
    id: handles[0]!.checkpointId,
    createdAt: Math.max(0, Math.floor(Date.now())),
    bytes: sumOfSizes(objectsOf(handles).values()),
    bytesUploaded: handles.reduce((sum, handle) => sum + handle.bytesUploaded, 0),
    keyGroups: job.keyGroups,
    offsets: mergeOffsets(handles),
    handles: owners.map(({ handle }) => handle),
    ...(!isInOrder && { subtasks: owners.map(({ subtask }) => subtask) }),
  };
}

/** Throws unless the handles, or backends, cover each operator's key groups exactly once. */
export function checkCoverage(
  owners: readonly { operator: string; keyGroups: number; ranges: readonly KeyGroupRange[] }[],
  job: Head,
): void {
  const other = owners.find((owner) => owner.keyGroups !== job.keyGroups);
  if (other) {
    throw invalid(
      `A backend has ${other.keyGroups} key groups but the job has ${job.keyGroups}; open it with the job's`,
    );
  }
  const fault = coverageFault(owners, job.operators, job.keyGroups);
  if (fault)
    throw invalid(`Not a whole checkpoint: ${fault}; cover every operator's key groups exactly once`);
}

/** A rescale could bring any two backends of an operator together, so they must agree on what a name is. */
function checkKinds(handles: readonly HandleRecord[]): void {
  const kinds = new Map<string, string>();
  for (const { operator, states } of handles) {
    for (const { name, kind } of states) {
      const id = JSON.stringify([operator, name]);
      const other = kinds.get(id) ?? kind;
      if (other !== kind) {
        throw invalid(
          `${describe(name)} is ${other} state in one backend and ${kind} state in another; rename one`,
        );
      }
      kinds.set(id, kind);
    }
  }
}

/** Gives out a job's ids, and publishes its checkpoints, one at a time and with rising ids. */
export class Committer {
  /** What is live under the last acknowledged head. */
  liveness: Liveness;
  /** The highest id that was given out. */
  lastId: number;
  readonly #store: ObjectStore;
  /** By changelog and partition. See `#raiseFloors`. */
  readonly #floors = new Map<string, { offset: number; throughId: number }>();
  /** The highest head that we tried to publish, and its checkpoint. It may have landed, whatever we were told. */
  #attempted: { readonly id: number; readonly checkpoint?: CheckpointRecord } | undefined;
  readonly #drafts = new WeakSet<CheckpointRecord>();
  /** The latest checkpoint, while it is known. */
  #latest: CheckpointRecord | undefined;
  /** The changelog writers in the latest snapshot, once they are known. */
  #snapshotWriters: Map<string, number> | undefined;
  #fenced = false;
  readonly #inTurn = pLimit(1);

  constructor(store: ObjectStore, liveness: Liveness) {
    this.#store = store;
    this.liveness = liveness;
    this.lastId = liveness.head.id;
  }

  nextId(): number {
    if ((this.lastId + 1) % IDS_PER_EPOCH === 0)
      throw invalid('This job has run out of checkpoint ids; open a new one');
    return ++this.lastId;
  }

  /** Whether the latest snapshot has lost an object, so that no light checkpoint may build on it. */
  get lostSnapshot(): boolean {
    const snapshot = this.liveness.head.checkpoints.findLast(isSnapshot);
    return snapshot !== undefined && this.liveness.isBroken(snapshot.id);
  }

  assertNotFenced(): void {
    if (this.#fenced) throw fenced(this.#store);
  }

  /**
   * Stores the record of a checkpoint whose data is still on its way, which saves its commit a round trip. A record
   * counts for nothing until a head names it, and is collected like any upload if none does. The commit writes it
   * again if this fails, or if the handles turn out otherwise.
   */
  async draft(checkpoint: CheckpointRecord, signal: AbortSignal | undefined): Promise<void> {
    await this.#checkGains(checkpoint); // `recover` takes every whole record for a checkpoint.
    if (await this.#store.create(checkpointName(checkpoint.id), encodeCheckpoint(checkpoint), { signal }))
      this.#drafts.add(checkpoint);
  }

  /** `signal` is heeded until the publishing starts. */
  commit(checkpoint: CheckpointRecord, signal: AbortSignal | undefined): Promise<CheckpointRecord> {
    return this.#inTurn(() => this.#commit(checkpoint, signal));
  }

  /**
   * Publishes a head that tells the backends of these missing objects, if the last one does not, and resolves to
   * those that are still needed. To a fenced job they only seem missing, so it learns here that it is fenced.
   */
  declareMissing(names: readonly string[]): Promise<string[]> {
    return this.#inTurn(async () => {
      const { head } = this.liveness;
      const { missing = [] } = this.liveness.lacking(names).head;
      const known = new Set(head.missing);
      if (missing.every((name) => known.has(name))) return missing;
      this.#attempted = { id: this.nextId() };
      await this.#publish(new Liveness({ ...head, id: this.#attempted.id, missing }, this.liveness));
      return missing;
    });
  }

  async #commit(offered: CheckpointRecord, signal: AbortSignal | undefined): Promise<CheckpointRecord> {
    signal?.throwIfAborted();
    this.assertNotFenced();
    const { id } = offered;
    const { head } = this.liveness;
    const attempted = this.#attempted?.id === id ? this.#attempted.checkpoint : undefined;
    if (retains(head, id))
      return sameAs(attempted ?? (await findCheckpoint(this.#store, id)).checkpoint, offered);
    // Ids only rise, even after a failed commit. That commit's head may have landed, and would hide a lower one.
    if (id <= head.id || id < (this.#attempted?.id ?? 0)) {
      const orLoss = head.missing ? ', or by the finding that objects are missing' : '';
      throw superseded(`Checkpoint ${id} was overtaken by a later one${orLoss}`);
    }
    const checkpoint = attempted ? sameAs(attempted, offered) : await this.#withSnapshot(offered);
    for (const name of objectsOf(checkpoint.handles).keys()) {
      if (!this.liveness.isLive(name))
        throw superseded(`Checkpoint ${id} refers to ${name}, which has expired or is missing`);
    }
    await this.#checkGains(checkpoint);
    if (isSnapshot(checkpoint)) this.#raiseFloors(checkpoint);

    const record = this.#drafts.has(checkpoint) ? undefined : encodeCheckpoint(checkpoint);
    this.#attempted = { id, checkpoint };
    // 1. The record. A crash here leaves orphans for the collector. A taken name is a draft or our own earlier try.
    // No other bytes are ever put under this id, and a draft that lands late cannot overwrite them.
    if (record && !(await this.#store.create(checkpointName(id), record)))
      await this.#store.put(checkpointName(id), Readable.from([record]), { size: record.length });
    // 2. The commit point.
    this.#latest = undefined; // If this fails, only the store knows whether it took effect.
    await this.#publish(livenessAfter(this.liveness, checkpoint));
    this.#latest = checkpoint;
    if (isSnapshot(checkpoint)) this.#snapshotWriters = writersOf(checkpoint);
    return checkpoint;
  }

  /**
   * Refuses key groups that a backend took over from an earlier checkpoint than the latest, unless the latest has them
   * from that very rescale. What their last owner wrote in between would be lost.
   */
  async #checkGains({ id, handles }: CheckpointRecord): Promise<void> {
    if (!handles.some(({ gained }) => gained)) return;
    const latest = this.#latest ?? (await findCheckpoint(this.#store, undefined)).checkpoint;
    if (!latest || latest.id === id) return;
    const committed = latest.handles.flatMap(({ gained = [] }) => gained);
    for (const { range, from, by } of handles.flatMap(({ gained = [] }) => gained)) {
      const known = joinRanges(committed.filter((gain) => gain.by === by).map((gain) => gain.range));
      if (from >= latest.id || subtract([range], known).length === 0) continue;
      throw invalid(
        `Key groups ${formatRange(range)} were gained from checkpoint ${from}, but their last owner went on to ` +
          `checkpoint ${latest.id}; close the backends, and open them from that one`,
      );
    }
  }

  /**
   * Refuses a snapshot whose changelog offsets lie below an earlier one's. Once we have tried to publish a snapshot, the
   * changelog may be truncated up to it at any time, so the light checkpoints on a lower one could need records that are
   * gone. A snapshot can be lower if other backends took it, and the two barriers passed in the opposite order to their ids.
   *
   * A floor binds only the ids that were given out before it was set. A snapshot with a later id starts from the
   * changelog's end, so it is lower only if the changelog has lost records. Refusing it would stop all commits.
   */
  #raiseFloors(snapshot: CheckpointRecord): void {
    const offsets = lowestOffsets(marksOf(snapshot));
    for (const [partition, offset] of offsets) {
      const floor = this.#floors.get(partition);
      if (floor && snapshot.id <= floor.throughId && offset < floor.offset)
        throw superseded(`Checkpoint ${snapshot.id} lies below an earlier one in the changelog`);
    }
    for (const [partition, offset] of offsets)
      this.#floors.set(partition, { offset, throughId: this.lastId });
  }

  async #publish(next: Liveness): Promise<void> {
    try {
      await publishHead(this.#store, next.head);
    } catch (error) {
      this.#fenced ||= hasCode(error, 'FENCED');
      throw error;
    }
    this.liveness = next;
  }

  /**
   * Links a light checkpoint to the latest snapshot. Each of its changelog writers must be in that snapshot, at
   * the same or lower offsets. Otherwise no replay leads from the snapshot to the light checkpoint.
   */
  async #withSnapshot(offered: CheckpointRecord): Promise<CheckpointRecord> {
    if (!offered.handles.some(isLight)) return offered;
    const snapshotId = this.liveness.head.checkpoints.findLast(isSnapshot)?.id;
    if (snapshotId !== undefined)
      this.#snapshotWriters ??= writersOf(await readCheckpointRecord(this.#store, snapshotId));
    const heightInSnapshot = (writer: string): number => this.#snapshotWriters?.get(writer) ?? Infinity;
    if (
      !this.lostSnapshot &&
      [...writersOf(offered)].every(([writer, height]) => heightInSnapshot(writer) <= height)
    )
      return { ...offered, snapshotId };
    throw new KeyGroupsError(
      'SUPERSEDED',
      `Checkpoint ${offered.id} is light, but a backend in it has no committed snapshot to build on; take a new checkpoint that is not light`,
    );
  }
}

/** Lets a commit be retried, but refuses other handles under an id whose record may be stored already. */
function sameAs(earlier: CheckpointRecord | undefined, offered: CheckpointRecord): CheckpointRecord {
  const textOf = ({ handles }: CheckpointRecord): string => JSON.stringify(withEachOffsetOnce(handles));
  if (earlier && textOf(earlier) === textOf(offered)) return earlier;
  throw superseded(`Checkpoint id ${offered.id} was already used for other handles`);
}

function superseded(what: string): KeyGroupsError {
  return new KeyGroupsError('SUPERSEDED', `${what}; take a new checkpoint`);
}

/** A head may drop checkpoints but adds only the new one, because an expired one may be deleted already. */
function livenessAfter(earlier: Liveness, added: CheckpointRecord): Liveness {
  const { unverified: doubted, missing = [], ...head } = earlier.head;
  const all = [...head.checkpoints, summarize(added)];
  const unverified = new Set(doubted);
  if (added.handles.some((handle) => handle.unverified) || unverified.has(added.snapshotId ?? -1))
    unverified.add(added.id);
  // A light checkpoint builds on the latest snapshot before it, which the snapshots' own count keeps there.
  const last = (some: typeof all): typeof all => [
    ...some.slice(-head.retain),
    ...some.filter(isSnapshot).slice(-head.retain),
  ];
  // Files that a lazy restore has yet to check may prove damaged, so what rests on them replaces only its like.
  const kept = new Set([...last(all), ...last(all.filter(({ id }) => !unverified.has(id)))]);
  const next: Head = { ...head, id: added.id, checkpoints: all.filter((checkpoint) => kept.has(checkpoint)) };
  const stillUnverified = [...unverified].filter((id) => retains(next, id));
  if (stillUnverified.length > 0) next.unverified = stillUnverified;
  return new Liveness(next, earlier).knowing(added.id, added.handles).lacking(missing);
}

/** The changelog writers of a checkpoint's handles, each with the sum of its offsets, which only rises. */
function writersOf(checkpoint: CheckpointRecord | undefined): Map<string, number> {
  return new Map(
    marksOf(checkpoint).map(({ writer, positions }) => [
      writer,
      positions.reduce((sum, { offset }) => sum + offset, 0),
    ]),
  );
}
