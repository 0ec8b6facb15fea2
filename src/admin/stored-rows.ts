// Reads and writes a checkpoint's rows as they are stored, through backends in a temporary directory. Reading writes
// nothing to the checkpoint's store or its changelogs.
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { Row, StoredRow, StoredRows } from '../state/stored-rows.js';
import { openBackend } from '../backend/open.js';
import type { Backend, BackendOptions } from '../backend/types.js';
import { MAX_INT32 } from '../base/arguments.js';
import { describe, invalid, typed } from '../base/errors.js';
import { Connection } from '../changelog/connection.js';
import type { Changelog } from '../changelog/types.js';
import { assertSnapshot, type CheckpointRecord } from '../format/checkpoint.js';
import { type HandleRecord, isLight, type StoredState } from '../format/handle.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import { NEVER } from '../format/rows.js';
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

/** Visits a whole state, and lets the event loop turn now and then so that a signal is heard. */
export async function forEachRow(
  backend: Backend,
  state: StoredState,
  signal: AbortSignal | undefined,
  visit: (row: StoredRow, rows: StoredRows) => void,
): Promise<void> {
  const rows = backend.storedRows(state.name, state.kind);
  let visited = 0;
  for (const row of rows.all()) {
    visit(row, rows);
    if (++visited % ROWS_PER_TURN > 0) continue;
    await nextTurn();
    signal?.throwIfAborted();
  }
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
    if (!this.#rows.has(name)) this.#rows.set(name, this.backend.storedRows(name, kind));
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
