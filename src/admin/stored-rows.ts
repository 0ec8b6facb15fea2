// Reads and writes a checkpoint's rows as they are stored, through backends in a temporary directory. Reading writes
// nothing to the checkpoint's store or its changelogs.
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { LocalBackend } from '../backend/backend.js';
import { openBackend } from '../backend/open-backend.js';
import type { Backend, BackendOptions } from '../backend/types.js';
import { MAX_INT32 } from '../base/arguments.js';
import { describe, invalid, typed } from '../base/errors.js';
import { Connection } from '../changelog/connection.js';
import type { Changelog } from '../changelog/types.js';
import { assertSnapshot, type CheckpointRecord } from '../format/checkpoint.js';
import { type HandleRecord, isLight, type StoredState } from '../format/handle.js';
import type { KeyGroupRange, Key } from '../format/key-groups.js';
import { deadlineOf, NEVER, payloadAt, scratch, StateKeys } from '../format/rows.js';
import type { Keyspace } from '../rows/keyspace.js';
import { type Cursor, scanRun, scanState } from '../rows/scan.js';
import { Catalog, type StateCatalog } from '../state/catalog.js';
import type { ObjectStore } from '../store/object-store.js';

/** A checkpoint, and all that is needed to read it. */
export interface StoredCheckpoint {
  readonly store: ObjectStore;
  readonly checkpoint: CheckpointRecord;
  /** Its operators' changelogs, in any order. Only a light checkpoint needs them. */
  readonly changelogs?: readonly Changelog[] | undefined;
  readonly signal: AbortSignal | undefined;
}

type Reading = Pick<BackendOptions, 'onProgress' | 'lazy'>;

/** The changelog that the handle was written with. Undefined if it had none, or if none is named. */
export async function changelogOf(
  stored: StoredCheckpoint,
  handle: HandleRecord,
): Promise<Changelog | undefined> {
  const { checkpoint, changelogs = [], signal } = stored;
  if (changelogs.length === 0) assertSnapshot(checkpoint);
  if (changelogs.length === 0 || !handle.changelog) return undefined;
  for (const changelog of changelogs) {
    const connection = await Connection.open(changelog, undefined, signal);
    await connection.close();
    if (connection.id === handle.changelog.log) return changelog;
  }
  throw invalid(
    `Operator ${describe(handle.operator)} did not write checkpoint ${checkpoint.id} with ` +
      `${changelogs.map(({ location }) => location).join(' or ')}; name the changelog that it uses`,
  );
}

/**
 * The ranges in which to read a whole handle: one for each shard, which bounds the disk that is needed. A light
 * handle is read in one, because each range would replay the same changelog.
 */
export function piecesOf(handle: HandleRecord): KeyGroupRange[] {
  return isLight(handle) ? [handle.range] : handle.shards.map(({ range }) => range);
}

/** Restores a range of the handle, for as long as `use` runs. With `lazy`, only what is read is fetched. */
export async function withRange<T>(
  stored: StoredCheckpoint,
  handle: HandleRecord,
  range: KeyGroupRange,
  reading: Reading,
  use: (backend: Backend) => Promise<T>,
): Promise<T> {
  const { store, checkpoint: from, signal } = stored;
  const place = { store, from, operator: handle.operator, range, shards: handle.cells, signal };
  // A replay may have to wait for whole files, so they are only held back when there is none.
  const more = isLight(handle) ? { fromChangelog: await changelogOf(stored, handle) } : { onDemand: true };
  return withScratchBackend({ ...place, ...reading, ...more }, use);
}

const MEMORY_BYTES = 32 * 2 ** 20;
/** Measuring and rebuilding in the background would only tidy files that are about to be removed. */
const NO_UPKEEP = { periodMs: MAX_INT32 };

/** Restores a range into a temporary directory, for as long as `use` runs. */
export function withScratchBackend<T>(
  options: Omit<BackendOptions, 'dir'>,
  use: (backend: Backend) => Promise<T>,
): Promise<T> {
  // Range tombstones, so that no time goes into deleting strays one by one.
  const settings = { ...options, clip: 'range', memoryBytes: MEMORY_BYTES } as const;
  return withScratchBackends([settings], ([backend]) => use(backend!));
}

/** Opens backends in a temporary directory, for as long as `use` runs. */
export async function withScratchBackends<T>(
  options: readonly Omit<BackendOptions, 'dir'>[],
  use: (backends: readonly Backend[]) => Promise<T>,
): Promise<T> {
  const dir = makeDirectory();
  const remove = (): void => rmSync(dir, { recursive: true, force: true, maxRetries: 3 });
  process.once('exit', remove);
  const backends: Backend[] = [];
  try {
    try {
      for (const each of options)
        backends.push(
          await openBackend({
            ...each,
            now: beforeAnyDeadline,
            upkeep: NO_UPKEEP,
            dir: join(dir, String(backends.length)),
          }),
        );
      return await use(backends);
    } finally {
      await Promise.all(backends.map((backend) => backend.close()));
    }
  } finally {
    process.off('exit', remove);
    remove();
  }
}

/** The job's clock may be event time. A tool does not know it, so nothing may expire in its backends. */
function beforeAnyDeadline(): number {
  return -Infinity;
}

function makeDirectory(): string {
  try {
    return mkdtempSync(join(tmpdir(), 'keygroups-'));
  } catch (error) {
    throw typed(error, `make a directory in ${tmpdir()}, which TMPDIR chooses`);
  }
}

// One state's rows as they are stored: no codec runs, no clock is read and nothing is swept.

const ROWS_PER_TURN = 5000;

/** A value, a map's entry, a list's item or a timer. */
export interface Row {
  readonly key: Key;
  /** A map's field, an item's position or a timer's time. */
  readonly place?: Key | undefined;
  readonly payload: Uint8Array;
  /** `NEVER` if it does not expire. */
  readonly deadline: number;
}

export interface StoredRow extends Row {
  readonly payload: Buffer;
}

/** Visits a whole state, and lets the event loop turn now and then so that a signal is heard. */
export async function forEachRow(
  backend: Backend,
  state: StoredState,
  signal: AbortSignal | undefined,
  visit: (row: StoredRow, rows: StoredRows) => void,
): Promise<void> {
  const rows = new StoredRows(backend, state);
  let visited = 0;
  for (const row of rows.all()) {
    visit(row, rows);
    if (++visited % ROWS_PER_TURN > 0) continue;
    await nextTurn();
    signal?.throwIfAborted();
  }
}

export class StoredRows {
  readonly #keyspace: Keyspace;
  readonly #keys: StateKeys;

  constructor(backend: Backend, { name, kind }: StoredState) {
    this.#keyspace = LocalBackend.keyspaceOf(backend);
    this.#keys = new StateKeys(name, kind, this.#keyspace);
  }

  all(): Iterable<StoredRow> {
    return scanState(this.#keyspace, this.#keys, (cursor) => this.#take(cursor));
  }

  *of(key: Key): Iterable<StoredRow> {
    const rows = scanRun(this.#keyspace, this.#keys.ofKey(key), (cursor) => this.#take(cursor));
    // The run of a key's timers holds those of its whole key group.
    for (const row of rows) if (isSameKey(row.key, key)) yield row;
  }

  /** In a lazy restore, fetches what `of` reads. */
  load(key: Key): Promise<void> {
    return this.#keyspace.shards.load({ keys: [], runs: [this.#keys.ofKey(key)] });
  }

  put({ key, place, payload, deadline }: Row): void {
    this.#keyspace.put(scratch, this.#keys.writeRow(key, place), payload, deadline);
  }

  delete({ key, place }: Row): void {
    this.#keyspace.delete(scratch, this.#keys.writeRow(key, place));
  }

  #take(cursor: Cursor): StoredRow {
    const { key: storedKey, value } = cursor;
    cursor.next();
    return {
      key: this.#keys.keyIn(storedKey),
      place: this.#keys.placeIn(storedKey),
      payload: value.subarray(payloadAt(value, 0)),
      deadline: deadlineOf(value, 0),
    };
  }
}

function isSameKey(a: Key, b: Key): boolean {
  return typeof a === 'object' && typeof b === 'object' ? Buffer.compare(a, b) === 0 : a === b;
}

/** Writes stored rows to a backend, and keeps the catalog that its handle needs for them. */
export class RowWriter {
  readonly backend: Backend;
  readonly #catalog = new Catalog();
  readonly #rows = new Map<string, StoredRows>();

  constructor(backend: Backend) {
    this.backend = backend;
  }

  /** Takes over a handle's states whole, and makes later list items follow its own. */
  inherit(catalog: StateCatalog): void {
    this.#catalog.merge(catalog);
  }

  /** A state is listed as it is first seen, here or in `inherit`. A list item with no `place` goes to the end. */
  put(state: StoredState, row: Row): void {
    const { name, kind } = state;
    const catalog = this.#catalog;
    const listed = catalog.get(name);
    const expiring = row.deadline !== NEVER;
    if (listed?.kind !== kind || (expiring && !listed.expiring))
      catalog.add({ ...state, expiring: state.expiring || expiring });
    if (!this.#rows.has(name)) this.#rows.set(name, new StoredRows(this.backend, state));
    const place = kind === 'list' ? (row.place ?? catalog.listSequence++) : row.place;
    this.#rows.get(name)!.put({ ...row, place });
  }

  catalog(): { states: StoredState[]; listSequence: number } {
    const { states, listSequence } = this.#catalog;
    return { states, listSequence };
  }
}

/**
 * Copies each row of the handle's states, as it is stored, to the writer that `route` picks. Undefined leaves
 * the row out. A writer should `inherit` the handle first.
 */
export async function moveRows(
  stored: StoredCheckpoint & { readonly handle: HandleRecord },
  route: (row: Row, state: StoredState) => RowWriter | undefined,
): Promise<void> {
  const { handle, signal } = stored;
  for (const range of piecesOf(handle)) {
    await withRange(stored, handle, range, {}, async (backend) => {
      for (const state of handle.states)
        await forEachRow(backend, state, signal, (row) => route(row, state)?.put(state, row));
    });
  }
}
