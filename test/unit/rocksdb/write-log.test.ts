import { expect, it } from 'vitest';
import { frameRecord } from '../../../src/rocksdb/record-log.js';
import { gapIn, LogReader } from '../../../src/rocksdb/write-log.js';

function batch(first: number, count: number, bytes = 20): Buffer {
  const record = Buffer.alloc(bytes);
  record.writeBigUInt64LE(BigInt(first));
  record.writeUInt32LE(count, 8);
  return frameRecord(record);
}

it.each([11, 5000, 100_000])('finds the runs of writes in pieces of %i bytes', (size) => {
  const log = Buffer.concat([batch(5, 2, 32_761), batch(7, 3, 70_000), batch(12, 1)]);
  const reader = new LogReader(0);
  for (let at = 0; at < log.length; at += size) reader.read(log.subarray(at, at + size));
  expect(reader.isWhole).toBe(true);
  expect(reader.writes).toEqual([
    { first: 5, last: 9 },
    { first: 12, last: 12 },
  ]);
});

it('counts no write of a torn or damaged batch, nor any after it', () => {
  const log = Buffer.concat([batch(1, 1), batch(2, 1), batch(3, 1)]);
  for (const bytes of [log.subarray(0, 50), Buffer.from(log).fill(1, 50, 51)]) {
    const reader = new LogReader(0);
    reader.read(bytes);
    expect([reader.isWhole, reader.writes]).toEqual([false, [{ first: 1, last: 1 }]]);
  }
});

it('finds a gap before, between and after the logs', () => {
  const shard = { tableSequence: 10, sequence: 20 };
  const gap = (...runs: number[][]) =>
    gapIn(
      shard,
      runs.map(([first, last]) => ({ first: first!, last: last! })),
    );
  expect(gap([8, 15], [16, 20])).toBeUndefined();
  expect(gap([12, 20])).toEqual({ first: 11, last: 11 });
  expect(gap([11, 14], [17, 20])).toEqual({ first: 15, last: 16 });
  expect(gap([11, 19])).toEqual({ first: 20, last: 20 });
});
