import { copyFileSync, mkdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import { expect, it, onTestFinished } from 'vitest';
import type { StoredShard } from '../../../src/format/handle.js';
import { type Bounds, Database, type Rows } from '../../../src/rocksdb/database.js';
import { databaseFile, writeManifest } from '../../../src/rocksdb/manifest.js';
import { SMALL_BUDGET } from '../../../src/rocksdb/tuning.js';
import { gapIn, LogFile, LogReader } from '../../../src/rocksdb/write-log.js';
import { LoggedRows, Overlay } from '../../../src/shards/remote/layers.js';
import { indexLogs } from '../../../src/shards/remote/index-logs.js';
import { tempDir } from '../../support/temp-dir.js';

async function database(dir = tempDir(), create = true): Promise<Database> {
  const db = await Database.open(dir, SMALL_BUDGET, create);
  onTestFinished(() => db.close());
  return db;
}

function all(next: () => Rows): string[] {
  const found: string[] = [];
  for (let finished = false; !finished;) {
    const page = next();
    found.push(...page.rows.map((bytes) => bytes.toString('hex')));
    finished = page.finished;
  }
  return found;
}

it('reads like a database that took the same writes', async () => {
  const [base, scratch, model] = await Promise.all([database(), database(), database()]);
  const key = fc.nat(40);
  const steps = fc.array(
    fc.tuple(fc.constantFrom('put', 'delete', 'clear', 'scan'), key, key, fc.boolean()),
    {
      minLength: 20,
      maxLength: 40,
    },
  );
  let run = 0;
  fc.assert(
    fc.property(fc.array(key, { minLength: 20, maxLength: 40 }), steps, (restored, steps) => {
      const keyAt = (at: number): Buffer => Buffer.of(run >> 8, run, at);
      run++;
      for (const db of [base, model]) {
        for (const at of restored) db.add(keyAt(at), Buffer.of(at));
        db.write();
      }
      const overlay = new Overlay(() => scratch, base);
      const atTheEnd: (() => void)[] = [];
      for (const [step, [kind, a, b, reverse]] of steps.entries()) {
        const bounds: Bounds = { gte: keyAt(Math.min(a, b)), lt: keyAt(Math.max(a, b) + 1), reverse };
        for (const side of [overlay, model]) {
          if (kind === 'clear') side.deleteRange(bounds);
          else if (kind !== 'scan')
            side.add(keyAt(a), kind === 'put' ? Buffer.alloc(b % 3, step) : undefined);
          side.write();
        }
        expect(overlay.get(keyAt(b))).toEqual(model.get(keyAt(b)));
        if (kind !== 'scan') continue;
        const limit = 1 + (step % 5);
        expect(overlay.query(bounds, limit, true)).toEqual(model.query(bounds, limit));
        const iterators = [overlay.iterator(bounds, true), model.iterator(bounds)];
        atTheEnd.push(() => {
          const [found, expected] = iterators.map((iterator) => {
            if (!reverse && step % 2) iterator.seek(keyAt((a + b) >> 1));
            return all(() => iterator.next(limit));
          });
          expect(found).toEqual(expected);
          for (const iterator of iterators) iterator.close();
        });
      }
      for (const check of atTheEnd) check();
    }),
    { numRuns: 60 },
  );
});

it('reads logs over tables like a database that replayed them', async () => {
  const [dir, tables, model] = [tempDir(), await database(), await database()];
  const key = fc.nat(40);
  const steps = fc.array(fc.tuple(fc.constantFrom('put', 'put', 'delete', 'clear'), key, key), {
    maxLength: 30,
    size: 'max',
  });
  let run = 0;
  await fc.assert(
    fc.asyncProperty(
      fc.array(key, { minLength: 20, maxLength: 40 }),
      steps,
      steps,
      async (stored, ...logs) => {
        // Bytes above 127 and keys that start with another key are where an order of text could differ.
        const keyAt = (at: number): Buffer =>
          Buffer.of(run >> 8, run, 12 * (at >> 1), ...(at % 2 ? [0] : []));
        run++;
        for (const db of [tables, model]) {
          for (const at of stored) db.add(keyAt(at), Buffer.of(at));
          db.write();
        }
        let sequence = 0;
        const files = logs.map((steps, number) => {
          const log = new LogFile(join(dir, `${run}-${number}`), sequence);
          for (const [step, [kind, a, b]] of steps.entries()) {
            for (const side of [log, model]) {
              if (kind === 'clear')
                side.deleteRange({ gte: keyAt(a), lt: keyAt(Math.min(41, a + 1 + (b % 9))) });
              else
                side.add(keyAt(a), kind === 'put' ? Buffer.alloc(b > 38 ? 40_000 : b % 3, step) : undefined);
            }
            model.write();
            if (step % 3 === 0) log.write();
          }
          log.write();
          log.close();
          sequence = log.sequence;
          return { id: log.path, size: log.size };
        });
        const logged = files.filter(({ size }) => size > 0);
        const shard = {
          range: { start: 0, end: 1 },
          tableSequence: 0,
          sequence,
          logs: logged,
        } as unknown as StoredShard;
        const rows = new LoggedRows(structuredClone(await indexLogs(shard, ({ id }) => id)), tables);
        const text = ({ rows, finished }: Rows): string =>
          `${rows.map((row) => row.toString('base64')).join()} ${finished}`;
        for (let at = 0; at <= 40; at++) {
          expect(rows.get(keyAt(at))?.toString('base64')).toBe(model.get(keyAt(at))?.toString('base64'));
          const bounds = { gte: keyAt(at >> 1), lt: keyAt(at + 1), reverse: at % 3 === 0 };
          expect(text(rows.query(bounds, 1 + (at % 7), true))).toBe(text(model.query(bounds, 1 + (at % 7))));
        }
        const longer = indexLogs({ ...shard, sequence: sequence + 1 }, ({ id }) => id);
        await expect(longer).rejects.toMatchObject({ code: 'CORRUPT' });
      },
    ),
    { numRuns: 60 },
  );
});

it('writes a log that RocksDB replays, wherever in a block a record ends', async () => {
  const [dir, model] = [tempDir(), await database()];
  const log = new LogFile(join(dir, 'writes'), 70);
  onTestFinished(() => log.close());
  const write = (key: number, value: Uint8Array | undefined): void => {
    for (const side of [log, model]) {
      side.add(Buffer.of(1, key), value);
      side.write();
    }
  };
  // A record with a key of 2 bytes and a value of over 16 KiB takes 26 bytes more than the value.
  const left = new Set<number>();
  for (let spare = 0; spare < 10; spare++) {
    write(spare, Buffer.alloc(32768 - (log.size % 32768) - 26 - spare, spare));
    left.add((32768 - (log.size % 32768)) % 32768);
    write(100 + spare, Buffer.of(spare));
  }
  expect([...left]).toEqual([0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
  write(200, Buffer.alloc(3 * 2 ** 20, 1));
  write(100, undefined);
  for (const side of [log, model]) side.deleteRange({ gte: Buffer.of(1, 2), lt: Buffer.of(1, 4) });
  log.write();

  const reader = new LogReader(0);
  reader.read(readFileSync(log.path));
  expect([reader.isWhole, gapIn({ tableSequence: 70, sequence: log.sequence }, reader.writes)]).toEqual([
    true,
    undefined,
  ]);
  const replay = join(dir, 'replay');
  mkdirSync(replay);
  copyFileSync(log.path, databaseFile(replay, 5, 'log'));
  writeManifest(replay, { tables: [], logs: [{ number: 5 }], tableSequence: 70 });
  const db = await database(replay, false);
  expect(db.sequence).toBe(70 + model.sequence);
  const [found, expected] = [db, model].map((side) => {
    const iterator = side.iterator({ gte: Buffer.of(1), lt: Buffer.of(2) });
    return all(() => iterator.next(100));
  });
  expect(found).toEqual(expected);
});
