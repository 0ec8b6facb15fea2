import { randomBytes } from 'node:crypto';
import { appendFileSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it } from 'vitest';
import { decodeEdit, LiveFileTracker, writeManifest } from '../../../src/rocksdb/manifest.js';
import { frameRecord, readRecords } from '../../../src/rocksdb/record-log.js';
import { tempDir } from '../../support/temp-dir.js';

/** The bounds of a file that holds key groups 1 to 256, then its sequence numbers and no custom field. */
const bound = (group: number): number[] => [11, group >> 8, group & 0xff, 1, ...Buffer.alloc(8)];
const metadata = Buffer.from([...bound(1), ...bound(256), 1, 9, 1]).toString('base64');
const table = (number: number) => ({ number, level: 0, size: 2 ** 33, metadata });

it.each([1, 32_761, 32_762, 100_000])('reads back a record of %i bytes, and waits for a torn one', (size) => {
  const record = randomBytes(size);
  const framed = frameRecord(record);
  expect(readRecords(framed, 0)).toEqual({ records: [record], consumed: framed.length });
  for (const torn of [3, 7, framed.length - 1])
    expect(readRecords(framed.subarray(0, torn), 0)).toEqual({ records: [], consumed: 0 });
});

it('skips the padding at the end of a block', () => {
  const bytes = Buffer.concat([Buffer.alloc(6), frameRecord(Buffer.from('next'))]);
  expect(readRecords(bytes, 32_762).records.map(String)).toEqual(['next']);
});

it('refuses a damaged record and an unknown tag, and skips a tag that is safe to ignore', () => {
  expect(() => readRecords(frameRecord(Buffer.from('record')).fill(0, 8, 9), 0)).toThrow('damaged');
  expect(() => decodeEdit(Buffer.of(99, 1))).toThrow('unknown tag 99');
  expect(decodeEdit(Buffer.of(0x81, 0x40, 2, 0xff, 0xff, 2, 7))).toMatchObject({ logNumber: 7 });
});

it('follows a MANIFEST as it is appended to, torn and replaced', () => {
  const dir = tempDir();
  for (const log of ['000003.log', '000006.log']) writeFileSync(join(dir, log), '');
  writeManifest(dir, { tables: [table(4), table(5)], logs: [{ number: 6 }], tableSequence: 9 });
  const tracker = new LiveFileTracker(dir);
  const live = (number: number) => ({ ...table(number), range: { start: 1, end: 257 } });
  expect(tracker.list()).toEqual({ tables: [live(4), live(5)], logs: [6], logNumber: 6, tableSequence: 9 });

  const manifest = join(dir, readFileSync(join(dir, 'CURRENT'), 'utf8').trim());
  const deleteFile4 = frameRecord(Buffer.of(6, 0, 4));
  appendFileSync(manifest, deleteFile4.subarray(0, 8));
  expect(tracker.list().tables).toHaveLength(2);
  appendFileSync(manifest, deleteFile4.subarray(8));
  expect(tracker.list().tables).toEqual([live(5)]);

  writeManifest(dir, { tables: [table(20)], logs: [], tableSequence: 30 });
  expect(tracker.list()).toEqual({ tables: [live(20)], logs: [], logNumber: 21, tableSequence: 30 });
});
