// The files of a database directory: listing those of an open one, and describing those of a new one.
import { randomUUID } from 'node:crypto';
import { closeSync, fstatSync, openSync, readdirSync, readFileSync, readSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { internal, KeyGroupsError } from '../base/errors.js';
import { rangeBetween } from '../format/key-encoding.js';
import type { KeyGroupRange } from '../format/key-groups.js';
import { frameRecord, readRecords, VarintReader, varints } from './record-log.js';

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
  const comparator = Buffer.from('leveldb.BytewiseComparator');
  const edit = Buffer.concat([
    varints(COMPARATOR, comparator.length),
    comparator,
    varints(LOG_NUMBER, files.logs[0]?.number ?? highest + 1),
    varints(NEXT_FILE_NUMBER, highest + 2),
    varints(LAST_SEQUENCE, files.tableSequence),
    ...files.tables.flatMap((table) => [
      varints(NEW_FILE, table.level, table.number, table.size),
      Buffer.from(table.metadata, 'base64'),
    ]),
  ]);
  writeFileSync(join(dir, name), frameRecord(edit));
  writeFileSync(join(dir, 'CURRENT'), `${name}\n`);
  writeFileSync(join(dir, 'IDENTITY'), randomUUID()); // RocksDB would write it with two syncs.
}

// The records of a MANIFEST (db/version_edit.cc): a series of varint tags, each with its fields.

const COMPARATOR = 1;
const LOG_NUMBER = 2;
const NEXT_FILE_NUMBER = 3;
const LAST_SEQUENCE = 4;
const DELETED_FILE = 6;
const PREVIOUS_LOG_NUMBER = 9;
const MIN_LOG_NUMBER_TO_KEEP = 10;
const NEW_FILE = 103;
const MAX_COLUMN_FAMILY = 203;
const SAFE_TO_IGNORE = 1 << 13;
const UNUSED_NUMBERS = [NEXT_FILE_NUMBER, PREVIOUS_LOG_NUMBER, MIN_LOG_NUMBER_TO_KEEP, MAX_COLUMN_FAMILY];

const END_OF_FIELDS = 1;
const MIN_LOG_NUMBER_FIELD = 3;
const CREATION_TIME_FIELD = 6;
const TAIL_SIZE_FIELD = 15;

export interface TableEntry {
  readonly number: number;
  readonly level: number;
  readonly size: number;
  /** In base64, the rest of the entry: key bounds, sequence numbers and custom fields. */
  readonly metadata: string;
}

export interface LiveTable extends TableEntry {
  /** The key groups that its keys and tombstones reach into. */
  readonly range: KeyGroupRange;
}

export interface VersionEdit {
  logNumber?: number;
  lastSequence?: number;
  readonly deleted: number[];
  readonly added: LiveTable[];
}

export function decodeEdit(record: Buffer): VersionEdit {
  const reader = new VarintReader(record);
  const edit: VersionEdit = { deleted: [], added: [] };
  while (reader.at < record.length) {
    const tag = reader.varint();
    if (tag === LOG_NUMBER) edit.logNumber = reader.varint();
    else if (tag === LAST_SEQUENCE) edit.lastSequence = reader.varint();
    else if (tag === NEW_FILE) edit.added.push(decodeTable(reader, record));
    else if (tag === DELETED_FILE) {
      reader.varint(); // Its level.
      edit.deleted.push(reader.varint());
    } else if (tag === COMPARATOR || tag & SAFE_TO_IGNORE) reader.slice();
    else if (UNUSED_NUMBERS.includes(tag)) reader.varint();
    else throw internal(`RocksDB wrote a MANIFEST entry with the unknown tag ${tag}`);
  }
  return edit;
}

function decodeTable(reader: VarintReader, record: Buffer): LiveTable {
  const [level, number, size] = [reader.varint(), reader.varint(), reader.varint()];
  const { range, bounds, fields } = decodeMetadata(record, reader);
  fields.delete(MIN_LOG_NUMBER_FIELD); // It describes the source database's logs, not the file.
  return { number, level, size, range, metadata: encodeMetadata(bounds, fields) };
}

/** `bounds` holds the table's lowest and highest keys, then its lowest and highest sequence numbers. */
function decodeMetadata(
  bytes: Buffer,
  reader = new VarintReader(bytes),
): { range: KeyGroupRange; bounds: Buffer; fields: Map<number, Buffer> } {
  const start = reader.at;
  const range = rangeBetween(reader.slice().subarray(0, -8), reader.slice().subarray(0, -8));
  reader.varint();
  reader.varint();
  const bounds = bytes.subarray(start, reader.at);
  const fields = new Map<number, Buffer>();
  for (let field = reader.varint(); field !== END_OF_FIELDS; field = reader.varint())
    fields.set(field, reader.slice());
  return { range, bounds, fields };
}

function encodeMetadata(bounds: Buffer, fields: Map<number, Buffer>): string {
  const encoded = [...fields].flatMap(([field, value]) => [varints(field, value.length), value]);
  return Buffer.concat([bounds, ...encoded, varints(END_OF_FIELDS)]).toString('base64');
}

/** How many bytes at a table's end are not data blocks. Undefined if its entry does not say. */
export function tailSizeOf(table: TableEntry): number | undefined {
  const size = decodeMetadata(Buffer.from(table.metadata, 'base64')).fields.get(TAIL_SIZE_FIELD);
  return (size && new VarintReader(size).varint()) || undefined;
}

/**
 * The table as if it had been written in 1970. The binding cannot ask for a compaction, but RocksDB compacts
 * a whole database when it opens one that has a table over 30 days old.
 */
export function madeAncient<T extends TableEntry>(table: T): T {
  const { bounds, fields } = decodeMetadata(Buffer.from(table.metadata, 'base64'));
  fields.set(CREATION_TIME_FIELD, varints(1));
  return { ...table, metadata: encodeMetadata(bounds, fields) };
}
