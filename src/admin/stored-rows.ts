// Reads and writes a checkpoint's rows as they are stored, through backends in a temporary directory. Reading writes
// nothing to the checkpoint's store or its changelogs.
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { Row, StoredRow, StoredRows } from '../state/stored-rows.js';
import { openBackend } from '../backend/open.js';
import type { Backend, BackendOptions, SnapshotOptions } from '../backend/types.js';
import { MAX_INT32 } from '../base/options.js';
import { describe, invalid, typed } from '../base/errors.js';
import { Cleanup } from '../base/task-group.js';
import { latestCommit } from '../changelog/commits.js';
import { Connection } from '../changelog/connection.js';
import type { Changelog } from '../changelog/types.js';
import { assertSnapshot, type CheckpointRecord } from '../format/checkpoint.js';
import { type HandleRecord, needsReplay, parseHandle, type StoredState } from '../format/handle.js';
import { NEVER } from '../format/rows.js';
import { Catalog, type StateCatalog } from '../state/catalog.js';
import type { ObjectStore } from '../store/object-store.js';

/** A checkpoint, and all that is needed to read it. */
export interface StoredCheckpoint {
  readonly store: ObjectStore;
  readonly checkpoint: CheckpointRecord;
  /** Its operators' changelogs, in any order. Only a light checkpoint needs them, and a Kafka job's commits. */
  readonly changelogs?: readonly Changelog[] | undefined;
  readonly signal: AbortSignal | undefined;
  /** Told of each further amount that has been downloaded. */
  readonly onBytes?: ((bytes: number) => void) | undefined;
}

type ScratchOptions = Omit<BackendOptions, 'dir'>;

const READ_MEMORY_BYTES = 32 * 2 ** 20;
/** For all the backends that are being written at one time. */
const WRITE_MEMORY_BYTES = 128 * 2 ** 20;
const MIN_WRITE_MEMORY_BYTES = 2 ** 20;
/** Measuring and rebuilding in the background would only tidy files that are about to be removed. */
const NO_UPKEEP = { periodMs: MAX_INT32 };

/** The changelog that the handle was written with. Undefined if it had none, or if none is named. */
export async function changelogOf(
  stored: StoredCheckpoint,
  handle: HandleRecord,
): Promise<Changelog | undefined> {
  const { checkpoint, changelogs = [], signal } = stored;
  if (changelogs.length === 0) assertSnapshot(checkpoint);
  if (changelogs.length === 0 || !(handle.changelog ?? handle.commits)) return undefined;
  if (!handle.changelog) return changelogs[0]; // A Kafka job has one operator, and reading its commits checks the topic.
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

/** For the latest checkpoint. If a Kafka job's commits follow it and their changelog is named, it moves on to the last. */
export async function atLatestCommit<T extends StoredCheckpoint>(stored: T): Promise<T> {
  const { checkpoint, changelogs: [changelog] = [], signal } = stored;
  return changelog
    ? { ...stored, checkpoint: await latestCommit(checkpoint, changelog, { signal }) }
    : stored;
}

/** The options that restore a whole handle. */
export function restoring(stored: StoredCheckpoint, handle: HandleRecord): ScratchOptions {
  const { store, checkpoint: from, signal, onBytes } = stored;
  let told = 0;
  const onProgress: BackendOptions['onProgress'] = ({ phase, done }) => {
    if (phase !== 'fetch') return;
    onBytes?.(done - told);
    told = done;
  };
  const { operator, ranges: range, cells: shards } = handle;
  return { store, from, operator, range, shards, signal, onProgress };
}

/** Restores the handle, or a range of it, for as long as `use` runs. With `lazy`, only what is read is fetched. */
export async function withHandle<T>(
  stored: StoredCheckpoint,
  handle: HandleRecord,
  part: Pick<BackendOptions, 'range' | 'lazy'>,
  use: (backend: Backend) => T | Promise<T>,
): Promise<T> {
  const options: ScratchOptions = {
    ...restoring(stored, handle),
    ...part,
    // A replay may have to wait for whole files, so they are only held back when there is none.
    ...(needsReplay(handle) ? { fromChangelog: await changelogOf(stored, handle) } : { onDemand: true }),
    clip: 'range', // So that no time goes into deleting strays one by one.
    memoryBytes: READ_MEMORY_BYTES,
  };
  return withWriters([options], async ([writer]) => use(writer!.backend));
}

/**
 * Restores a handle one shard at a time, which bounds the disk that is needed. A light handle is restored whole,
 * because each piece would replay the same changelog.
 */
export async function forEachPiece(
  stored: StoredCheckpoint,
  handle: HandleRecord,
  use: (backend: Backend) => Promise<void>,
): Promise<void> {
  const pieces = needsReplay(handle) ? [handle.ranges] : handle.shards.map(({ range }) => range);
  for (const range of pieces) await withHandle(stored, handle, { range }, use);
}

/** Opens backends in a temporary directory, for as long as `use` runs. */
export async function withWriters<T>(
  options: readonly ScratchOptions[],
  use: (writers: readonly RowWriter[]) => Promise<T>,
): Promise<T> {
  const root = makeDirectory();
  const remove = (): void => rmSync(root, { recursive: true, force: true, maxRetries: 3 });
  process.once('exit', remove);
  const cleanup = new Cleanup();
  cleanup.defer(() => process.off('exit', remove));
  cleanup.defer(remove);
  const memoryBytes = Math.max(MIN_WRITE_MEMORY_BYTES, Math.floor(WRITE_MEMORY_BYTES / options.length));
  const common = { memoryBytes, now: beforeAnyDeadline, upkeep: NO_UPKEEP };
  try {
    const writers: RowWriter[] = [];
    for (const [at, own] of options.entries()) {
      const backend = await openBackend({ ...common, ...own, dir: join(root, String(at)) });
      cleanup.defer(() => backend.close());
      writers.push(new RowWriter(backend));
    }
    return await use(writers);
  } finally {
    await cleanup.run();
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

  /** Uploads what was written to the backend's store. */
  async upload(options: SnapshotOptions): Promise<HandleRecord> {
    const { states, listSequence } = this.#catalog;
    return { ...parseHandle(await this.backend.snapshot(options)), states, listSequence };
  }
}

/** Gives the writers the handle's states, and each row, as it is stored, to the one that `route` picks, if any. */
export function moveRows(
  stored: StoredCheckpoint,
  handle: HandleRecord,
  writers: readonly RowWriter[],
  route: (row: Row, state: StoredState) => RowWriter | undefined,
): Promise<void> {
  for (const writer of writers) writer.inherit(handle);
  return forEachPiece(stored, handle, async (backend) => {
    for (const state of handle.states)
      await forEachRow(backend, state, stored.signal, (row) => route(row, state)?.put(state, row));
  });
}
