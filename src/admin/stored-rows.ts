// One state's rows as they are stored: no codec runs, no clock is read and nothing is swept.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { LocalBackend } from '../backend/backend.js';
import type { Backend } from '../backend/types.js';
import type { Cursor } from '../rows/cursor.js';
import type { Keyspace } from '../rows/keyspace.js';
import { startingWith } from '../rows/runs.js';
import { deadlineOf, payloadAt } from '../rows/stored-value.js';
import type { StoredState } from '../format/handle.js';
import { readInteger, readKey, skipKey, writeInteger, writeKey } from '../format/key-encoding.js';
import type { Key } from '../format/key-groups.js';
import { scanRun, scanState, SKIP } from '../state/scan.js';
import { copyScratch, scratch, StateKeys } from '../state/stored-key.js';

const TIME_BYTES = 8;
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
  readonly #kind: StoredState['kind'];

  constructor(backend: Backend, { name, kind }: StoredState) {
    this.#keyspace = LocalBackend.keyspaceOf(backend);
    this.#keys = new StateKeys(name, kind, backend.keyGroups, backend.range);
    this.#kind = kind;
  }

  all(): Iterable<StoredRow> {
    return scanState(this.#keyspace, this.#keys, (cursor) => this.#take(cursor));
  }

  of(key: Key): Iterable<StoredRow> {
    const keys = this.#keys;
    const prefix = copyScratch(keys.write(key));
    if (this.#kind !== 'timers')
      return scanRun(this.#keyspace, startingWith(prefix), (cursor) => this.#take(cursor));
    // Timers are in order of time, so a key's are anywhere in its group.
    const wanted = prefix.subarray(keys.restAt);
    return scanRun(this.#keyspace, keys.inGroup(prefix.readUInt16BE(0)), (cursor) => {
      if (wanted.equals(cursor.key.subarray(keys.restAt + TIME_BYTES))) return this.#take(cursor);
      cursor.next();
      return SKIP;
    });
  }

  /** In a lazy restore, fetches what `of` reads. */
  load(key: Key): Promise<void> {
    const prefix = copyScratch(this.#keys.write(key));
    const run = this.#kind === 'timers' ? this.#keys.inGroup(prefix.readUInt16BE(0)) : startingWith(prefix);
    return this.#keyspace.shards.load({ keys: [], runs: [run] });
  }

  put(row: Row): void {
    this.#keyspace.put(scratch, this.#write(row), row.payload, row.deadline);
  }

  delete(row: Row): void {
    this.#keyspace.delete(scratch, this.#write(row));
  }

  #write({ key, place }: Row): number {
    const keys = this.#keys;
    if (this.#kind === 'value') return keys.write(key);
    if (this.#kind === 'map') return writeKey(scratch, keys.write(key), place!);
    if (this.#kind === 'list') return writeInteger(scratch, keys.write(key), place as number);
    const length = keys.write(key, TIME_BYTES);
    writeInteger(scratch, keys.restAt, place as number);
    return length;
  }

  #take(cursor: Cursor): StoredRow {
    const { key: storedKey, value } = cursor;
    cursor.next();
    const at = this.#keys.restAt;
    const kind = this.#kind;
    let place: Key | undefined;
    if (kind === 'map') place = readKey(storedKey, skipKey(storedKey, at));
    else if (kind === 'list') place = readInteger(storedKey, skipKey(storedKey, at));
    else if (kind === 'timers') place = readInteger(storedKey, at);
    return {
      key: readKey(storedKey, kind === 'timers' ? at + TIME_BYTES : at),
      place,
      payload: value.subarray(payloadAt(value, 0)),
      deadline: deadlineOf(value, 0),
    };
  }
}
