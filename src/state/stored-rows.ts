// One state's rows as they are stored, for tools and runtimes. No codec runs, no clock is read, and nothing that is
// written here is entered in the catalog.
import type { Key } from '../format/key-groups.js';
import { copyScratch, deadlineOf, NEVER, payloadAt, scratch, StateKeys } from '../format/rows.js';
import type { StateKind } from '../format/types.js';
import type { Keyspace } from '../rows/keyspace.js';
import { scanRun, scanState } from '../rows/scan.js';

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

export class StoredRows {
  private readonly keyspace: Keyspace;
  readonly #keys: StateKeys;

  constructor(keyspace: Keyspace, name: string, kind: StateKind) {
    this.keyspace = keyspace;
    this.#keys = new StateKeys(name, kind, this.keyspace);
  }

  all(): Iterable<StoredRow> {
    return scanState(this.keyspace, this.#keys, this.#rowOf);
  }

  *of(key: Key): Iterable<StoredRow> {
    const rows = scanRun(this.keyspace, this.#keys.ofKey(key), this.#rowOf);
    // The run of a key's timers holds those of its whole key group.
    for (const row of rows) if (isSameKey(row.key, key)) yield row;
  }

  /** In a lazy restore, fetches what `of` reads. */
  load(key: Key): Promise<void> {
    return this.keyspace.shards.load({ keys: [], runs: [this.#keys.ofKey(key)] });
  }

  put({ key, place, payload, deadline }: Row): void {
    this.keyspace.put(scratch, this.#keys.writeRow(key, place), payload, deadline);
  }

  /** Writes a value past the row cache, for bulk that is read once. Its key must not have been read or written before. */
  putBulk(key: Key, payload: Uint8Array): void {
    this.keyspace.putUncached(copyScratch(this.#keys.write(key)), payload, NEVER);
  }

  getBulk(key: Key): Buffer | undefined {
    const stored = this.keyspace.getUncached(copyScratch(this.#keys.write(key)));
    return stored?.subarray(payloadAt(stored, 0));
  }

  delete({ key, place }: Row): void {
    this.keyspace.delete(scratch, this.#keys.writeRow(key, place));
  }

  readonly #rowOf = (storedKey: Buffer, storedValue: Buffer): StoredRow => ({
    key: this.#keys.keyIn(storedKey),
    place: this.#keys.placeIn(storedKey),
    payload: storedValue.subarray(payloadAt(storedValue, 0)),
    deadline: deadlineOf(storedValue, 0),
  });
}

export function isSameKey(a: Key, b: Key): boolean {
  return typeof a === 'object' && typeof b === 'object' ? Buffer.compare(a, b) === 0 : a === b;
}
