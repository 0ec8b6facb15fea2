// Writes as bytes, for the journal and the writer thread. They never leave the process. Each entry is
//
//   | kind: u8 | length: u32 LE | length: u32 LE | key | value |    or, for a range, its two bounds
import type { Engine } from './engine.js';

const HEADER_BYTES = 9;
const NOTHING = new Uint8Array();

export const [PUT, DELETE, DELETE_RANGE] = [0, 1, 2];

export function entryBytes(first: Uint8Array, second: Uint8Array = NOTHING): number {
  return HEADER_BYTES + first.length + second.length;
}

export function writeEntry(
  buffer: Buffer,
  at: number,
  kind: number,
  first: Uint8Array,
  second: Uint8Array = NOTHING,
): void {
  buffer[at] = kind;
  buffer.writeUInt32LE(first.length, at + 1);
  buffer.writeUInt32LE(second.length, at + 5);
  buffer.set(first, at + HEADER_BYTES);
  buffer.set(second, at + HEADER_BYTES + first.length);
}

export function applyEntries(entries: Buffer, target: Pick<Engine, 'add' | 'write' | 'deleteRange'>): void {
  if (entries.length === 0) return;
  const { buffer, byteOffset } = entries;
  for (let at = 0; at < entries.length;) {
    const kind = entries[at];
    const first = new Uint8Array(buffer, byteOffset + at + HEADER_BYTES, entries.readUInt32LE(at + 1));
    const second = new Uint8Array(buffer, first.byteOffset + first.length, entries.readUInt32LE(at + 5));
    at += entryBytes(first, second);
    if (kind !== DELETE_RANGE) target.add(first, kind === PUT ? second : undefined);
    else {
      target.write();
      target.deleteRange({ gte: first, lt: second });
    }
  }
  target.write();
}
