// The records of a MANIFEST (db/version_edit.cc): a series of varint tags, each with its fields.
import { internal } from '../base/errors.js';
import { rangeBetween } from '../key-groups/key-encoding.js';
import type { KeyGroupRange } from '../key-groups/range.js';
import { VarintReader, varints } from './varint.js';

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
    else if (
      [NEXT_FILE_NUMBER, PREVIOUS_LOG_NUMBER, MIN_LOG_NUMBER_TO_KEEP, MAX_COLUMN_FAMILY].includes(tag)
    ) {
      reader.varint();
    } else throw internal(`RocksDB wrote a MANIFEST entry with the unknown tag ${tag}`);
  }
  return edit;
}

function decodeTable(reader: VarintReader, record: Buffer): LiveTable {
  const level = reader.varint();
  const number = reader.varint();
  const size = reader.varint();
  const start = reader.at;
  const smallest = reader.slice().subarray(0, -8);
  const largest = reader.slice().subarray(0, -8);
  reader.varint();
  reader.varint();
  const kept = [record.subarray(start, reader.at)];
  for (let field = 0; field !== END_OF_FIELDS;) {
    const fieldStart = reader.at;
    field = reader.varint();
    if (field !== END_OF_FIELDS) reader.slice();
    // That field describes the source database's logs, not the file.
    if (field !== MIN_LOG_NUMBER_FIELD) kept.push(record.subarray(fieldStart, reader.at));
  }
  const range = rangeBetween(smallest, largest);
  return { number, level, size, range, metadata: Buffer.concat(kept).toString('base64') };
}

/** How many bytes at a table's end are not data blocks. Undefined if its entry does not say. */
export function tailSizeOf(table: TableEntry): number | undefined {
  const size = fieldsOf(table).fields.get(TAIL_SIZE_FIELD);
  return (size && new VarintReader(size).varint()) || undefined;
}

/**
 * The table as if it had been written in 1970. The binding cannot ask for a compaction, but RocksDB compacts
 * a whole database when it opens one that has a table over 30 days old.
 */
export function madeAncient<T extends TableEntry>(table: T): T {
  const { bounds, fields } = fieldsOf(table);
  fields.set(CREATION_TIME_FIELD, varints(1));
  const encoded = [...fields].flatMap(([field, value]) => [varints(field, value.length), value]);
  return {
    ...table,
    metadata: Buffer.concat([bounds, ...encoded, varints(END_OF_FIELDS)]).toString('base64'),
  };
}

function fieldsOf(table: TableEntry): { bounds: Buffer; fields: Map<number, Buffer> } {
  const metadata = Buffer.from(table.metadata, 'base64');
  const reader = new VarintReader(metadata);
  reader.slice(); // The lowest and highest keys, then the lowest and highest sequence numbers.
  reader.slice();
  reader.varint();
  reader.varint();
  const bounds = metadata.subarray(0, reader.at);
  const fields = new Map<number, Buffer>();
  for (let field = reader.varint(); field !== END_OF_FIELDS; field = reader.varint())
    fields.set(field, reader.slice());
  return { bounds, fields };
}

/** The one edit that describes a whole database. */
export function encodeEdit(version: {
  logNumber: number;
  nextFileNumber: number;
  lastSequence: number;
  tables: readonly TableEntry[];
}): Buffer {
  const comparator = Buffer.from('leveldb.BytewiseComparator');
  return Buffer.concat([
    varints(COMPARATOR, comparator.length),
    comparator,
    varints(LOG_NUMBER, version.logNumber),
    varints(NEXT_FILE_NUMBER, version.nextFileNumber),
    varints(LAST_SEQUENCE, version.lastSequence),
    ...version.tables.flatMap((table) => [
      varints(NEW_FILE, table.level, table.number, table.size),
      Buffer.from(table.metadata, 'base64'),
    ]),
  ]);
}
