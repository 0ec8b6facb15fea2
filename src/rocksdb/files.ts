// The files of a database directory: listing those of an open one, and describing those of a new one.
import { randomUUID } from 'node:crypto';
import { closeSync, fstatSync, openSync, readdirSync, readFileSync, readSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { KeyGroupsError } from '../base/errors.js';
import { frameRecord, readRecords } from './record-log.js';
import { decodeEdit, encodeEdit, type LiveTable, type TableEntry } from './version-edit.js';

const LAST_LEVEL = 6;
/** A table's properties are within this many bytes of its end. */
const PROPERTIES_BYTES = 4096;

export function databaseFile(dir: string, number: number, kind: 'sst' | 'log'): string {
  return `${dir}/${String(number).padStart(6, '0')}.${kind}`;
}

/** Files that together hold every write made so far. */
export interface LiveFiles {
  readonly tables: readonly LiveTable[];
  /** Numbers of the write-ahead logs, oldest first. */
  readonly logs: readonly number[];
  /** Logs below this number are in the tables. It rises with each flush. */
  readonly logNumber: number;
  /** The sequence number of the last write that is in the tables. */
  readonly tableSequence: number;
}

/** Follows the MANIFEST of an open database, reading only what was appended since the last call. */
export class LiveFileTracker {
  readonly #dir: string;
  readonly #tables = new Map<number, LiveTable>();
  #manifest = '';
  #offset = 0;
  #logNumber = 0;
  #tableSequence = 0;

  constructor(dir: string) {
    this.#dir = dir;
  }

  /**
   * Call with no write in progress. Flushes and compactions go on, so a listed file may be gone by the
   * time it is opened: list again then.
   */
  list(): LiveFiles {
    // Logs come first. One that is deleted before this listing was flushed, and the MANIFEST says so.
    const logs = readdirSync(this.#dir)
      .filter((name) => name.endsWith('.log'))
      .map((name) => parseInt(name, 10));
    this.#catchUp();
    return {
      tables: [...this.#tables.values()],
      logs: logs.filter((number) => number >= this.#logNumber).sort((a, b) => a - b),
      logNumber: this.#logNumber,
      tableSequence: this.#tableSequence,
    };
  }

  #catchUp(): void {
    const manifest = readFileSync(join(this.#dir, 'CURRENT'), 'latin1').trim();
    if (!/^MANIFEST-\d+$/.test(manifest)) throw damaged(join(this.#dir, 'CURRENT'));
    if (manifest !== this.#manifest) {
      this.#manifest = manifest;
      this.#offset = 0;
      this.#tables.clear();
    }
    const { records, consumed } = recordsFrom(join(this.#dir, manifest), this.#offset);
    for (const edit of records.map(decodeEdit)) {
      // Deletions come first: moving a file deletes it from one level and adds it to another.
      for (const number of edit.deleted) this.#tables.delete(number);
      for (const table of edit.added) this.#tables.set(table.number, table);
      this.#logNumber = Math.max(this.#logNumber, edit.logNumber ?? 0);
      this.#tableSequence = Math.max(this.#tableSequence, edit.lastSequence ?? 0);
    }
    this.#offset += consumed;
  }
}

/**
 * Whether the oldest of these tables was written without compression. Only newer ones are left so by choice, and
 * they are never at the last level.
 */
export function lacksCompression<T extends TableEntry>(
  tables: readonly T[],
  pathOf: (table: T) => string,
): boolean {
  const oldest = tables.find(({ level }) => level === LAST_LEVEL);
  if (!oldest) return false;
  const properties = readFrom(pathOf(oldest), Math.max(0, oldest.size - PROPERTIES_BYTES));
  // The property is rocksdb.compression. It shares its first letters with the one before, so they are left out.
  return properties.includes('ressionNoCompression');
}

function recordsFrom(path: string, offset: number): ReturnType<typeof readRecords> {
  const bytes = readFrom(path, offset);
  try {
    return readRecords(bytes, offset);
  } catch (cause) {
    throw damaged(path, { cause });
  }
}

function readFrom(path: string, offset: number): Buffer {
  const fd = openSync(path, 'r');
  try {
    const bytes = Buffer.allocUnsafe(Math.max(0, fstatSync(fd).size - offset));
    return bytes.subarray(0, readSync(fd, bytes, 0, bytes.length, offset));
  } finally {
    closeSync(fd);
  }
}

function damaged(path: string, options?: { cause: unknown }): KeyGroupsError {
  return new KeyGroupsError(
    'CORRUPT',
    `${path} is damaged; reopen the backend from its last checkpoint`,
    options,
  );
}

/** Makes `dir`, which holds these tables and logs, a database. */
export function writeManifest(
  dir: string,
  files: { tables: readonly TableEntry[]; logs: readonly { number: number }[]; tableSequence: number },
): void {
  const highest = [...files.tables, ...files.logs].reduce((max, file) => Math.max(max, file.number), 0);
  const name = `MANIFEST-${String(highest + 1).padStart(6, '0')}`;
  const edit = encodeEdit({
    logNumber: files.logs[0]?.number ?? highest + 1,
    nextFileNumber: highest + 2,
    lastSequence: files.tableSequence,
    tables: files.tables,
  });
  writeFileSync(join(dir, name), frameRecord(edit));
  writeFileSync(join(dir, 'CURRENT'), `${name}\n`);
  writeFileSync(join(dir, 'IDENTITY'), randomUUID()); // RocksDB would write it with two syncs.
}
