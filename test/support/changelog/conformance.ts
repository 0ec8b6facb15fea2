import type { ChangelogRecord } from 'keygroups';
import { expect, it } from 'vitest';
import { connect, LOG_ID, type MakeLog, readAll } from './rig.js';

const record = (key: string, value?: string): ChangelogRecord => ({
  key: Buffer.from(`\0\0${key}`),
  value: value === undefined ? undefined : Buffer.from(value),
});
const text = ({ key, value }: ChangelogRecord): string =>
  `${Buffer.from(key).toString('utf8', 2)}=${value ? Buffer.from(value).toString() : '<deleted>'}`;

/** What every `Changelog` must do. */
export function conformance(make: MakeLog): void {
  it('has no id until it is given one, and then keeps the first', async () => {
    const { changelog } = await make(3);
    const reader = await connect(changelog);
    expect([reader.id, reader.partitions]).toEqual([undefined, 3]);
    expect(await reader.bounds(0)).toEqual({ start: 0, end: 0 });

    const offered = ['1', '2', '3'].map((digit) => digit.repeat(32));
    const ids = (await Promise.all(offered.map((id) => connect(changelog, id)))).map(({ id }) => id);
    expect(offered).toContain(ids[0]);
    expect(new Set([...ids, (await connect(changelog)).id, (await connect(changelog, LOG_ID)).id]).size).toBe(
      1,
    );
  });

  it('starts a partition at offset 0, and tells a tombstone from an empty value', async () => {
    const log = await connect((await make(3)).changelog, LOG_ID);
    const before = Date.now();
    const span = await log.append(1, [record('a', '1'), record('b'), record('c', '')]);
    expect(span.start).toBe(0);
    expect(await log.bounds(1)).toEqual(span);
    expect(await log.bounds(2)).toEqual({ start: 0, end: 0 });
    const batch = (await log.read(1, span))!;
    expect(batch).toMatchObject({ end: span.end, compacted: false });
    expect(batch.records.map(text)).toEqual(['a=1', 'b=<deleted>', 'c=']);
    for (const { timestamp } of batch.records) expect(timestamp).toBeGreaterThanOrEqual(before);
  });

  it('gives appends that race spans of their own, each holding just its records', async () => {
    const { changelog } = await make(2);
    const logs = await Promise.all([0, 1, 2].map(() => connect(changelog, LOG_ID)));
    await Promise.all(
      logs.map(async (log, writer) => {
        for (let round = 0, end = 0; round < 5; round++) {
          const records = [0, 1, 2].map((index) => record(`${writer}.${round}`, String(index)));
          const span = await log.append(1, records);
          expect(span.start).toBeGreaterThanOrEqual(end);
          end = span.end;
          expect((await logs[0]!.read(1, span))!.records.map(text)).toEqual(records.map(text));
        }
      }),
    );
    expect(await readAll(logs[1]!, 1)).toHaveLength(45);
  });

  it('takes a full batch of small records, or of one large one', async () => {
    const log = await connect((await make(2)).changelog, LOG_ID);
    const small = Array.from({ length: Math.floor(log.batchBytes / (64 + 10)) }, (_, index) =>
      record(String(index), 'x'),
    );
    const large = record('large', 'y'.repeat(log.batchBytes - 64 - 7));
    await log.append(1, small);
    await log.append(1, [large]);
    expect((await readAll(log, 1)).map(text)).toEqual([...small, large].map(text));
  });

  it('reads nothing below its start, and goes on from its end when all is dropped', async () => {
    const { changelog, dropBefore } = await make(2);
    const log = await connect(changelog, LOG_ID);
    const first = await log.append(1, [record('a', '1')]);
    const second = await log.append(1, [record('b', '2')]);
    await dropBefore(1, second.start);
    expect(await log.bounds(1)).toEqual(second);
    expect(await log.read(1, first)).toBeUndefined();
    expect((await readAll(log, 1)).map(text)).toEqual(['b=2']);

    const stale = await connect(changelog);
    await stale.bounds(1);
    const third = await log.append(1, [record('c', '3')]);
    await dropBefore(1, third.end);
    expect(await (await connect(changelog)).bounds(1)).toEqual({ start: third.end, end: third.end });
    expect((await stale.append(1, [record('d', '4')])).start).toBe(third.end);
    expect(await log.read(1, { start: third.end + 10, end: third.end + 11 })).toBeUndefined();
  });
}
