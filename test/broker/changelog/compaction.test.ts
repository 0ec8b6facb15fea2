// The broker's own cleaner does the compacting here. Each test waits until it can see what the cleaner did.
import { randomBytes } from 'node:crypto';
import { type ChangelogRecord, readCheckpoint } from 'keygroups';
import { expect, it } from 'vitest';
import { coded } from '../../support/coded.js';
import { eventually } from '../../support/kafka.js';
import { makeKafkaLog } from '../../support/changelog/kafka-log.js';
import { connect, keysTo, readAll, Rig } from '../../support/changelog/rig.js';

/** A record in no key group. */
const filler = (name: Uint8Array): ChangelogRecord => ({
  key: Buffer.of(0xff, 0xff, ...name),
  value: Buffer.of(0),
});

async function compacting(tombstoneMs = 3_600_000) {
  const { changelog, reconfigure } = await makeKafkaLog(1, {
    'cleanup.policy': 'compact',
    'segment.ms': '50',
  });
  const rig = new Rig(changelog);
  return {
    rig,
    /** Lets the cleaner loose, until the records in key groups satisfy `done`. */
    compactUntil: async (done: (records: ChangelogRecord[]) => boolean | Promise<boolean>): Promise<void> => {
      await reconfigure({
        'cleanup.policy': 'compact',
        'segment.ms': '50',
        'min.cleanable.dirty.ratio': '0',
        'min.compaction.lag.ms': '100',
        'delete.retention.ms': String(tombstoneMs),
      });
      const log = await connect(changelog);
      await eventually(async () => {
        // A segment is rolled by an append, and cleaned only then.
        await log.append(0, [filler(randomBytes(8))]);
        expect(await done((await readAll(log, 0)).filter(({ key }) => key[0] !== 0xff))).toBe(true);
      });
    },
  };
}

it('replays across the gaps that compaction leaves, to a committed offset that is missing (quix-streams#1017)', async () => {
  const { rig, compactUntil } = await compacting();
  const run = await rig.start();
  await run.write(keysTo(50, 0)).snapshot();
  for (let round = 1; round <= 4; round++) await run.write(keysTo(40, round)).light();
  await run.write({ 'key-0': undefined }).light();
  // An idle commit moves the offset past a record that is not the backend's, and the cleaner removes that.
  const log = await connect(rig.changelog);
  const last = await log.append(0, [filler(Buffer.of(1))]);
  await run.light();
  await log.append(0, [filler(Buffer.of(1))]);
  await compactUntil(
    async (records) => records.length === 50 && (await log.read(0, last))!.records.length === 0,
  );

  const restored = await rig.peek();
  expect(restored.values).toEqual(run.values());
  expect(restored.changelog).toMatchObject({ exact: true, recordsReplayed: 40 });
});

it('keeps the committed values, because the trim superseded the uncommitted ones', async () => {
  const { rig, compactUntil } = await compacting();
  const crashed = await rig.start();
  await crashed.snapshot();
  await crashed.write({ a: 1, b: 1 }).light();
  await crashed.write({ a: 'uncommitted', b: undefined, c: 'uncommitted' }).flush();
  const next = await rig.start();
  await next.snapshot();
  await compactUntil((records) => records.length === 3);
  await next.light();
  expect(await rig.peek({ cleanStart: true })).toMatchObject({
    values: { a: 1, b: 1 },
    changelog: { snapshotId: undefined },
  });
  expect(await rig.lastRecords()).toEqual({ a: 1, b: 1 });
});

it("keeps the owner's values, because it repaired a fenced writer's", async () => {
  const { rig, compactUntil } = await compacting();
  const zombie = await rig.start();
  await zombie.snapshot();
  const owner = await rig.start();
  await owner.snapshot();
  await owner.write({ a: 1, b: 1 }).light();
  await zombie.write({ a: 'late', b: undefined }).flush();
  await owner.light();
  await owner.light();
  await compactUntil((records) => records.length === 2);
  await owner.light();
  expect((await rig.peek()).values).toEqual({ a: 1, b: 1 });
});

it('is INEXACT once an uncommitted record has replaced a committed one', async () => {
  const { rig, compactUntil } = await compacting();
  const run = await rig.start();
  const snapshot = await run.write({ a: 0 }).snapshot('0');
  await run.write({ a: 1, b: 1 }).light('1');
  await run.write({ a: 'uncommitted' }).flush();
  await compactUntil((records) => records.length === 2);

  await expect(rig.peek()).rejects.toThrow(coded('INEXACT', /uncommitted records old enough/));
  expect((await rig.peek({ bestEffort: true })).values).toEqual({ a: 'uncommitted', b: 1 });
  const from = await readCheckpoint(rig.store, snapshot.id);
  expect(await rig.peek({ from })).toMatchObject({
    values: { a: 0 },
    checkpoint: { offsets: { source: '0' } },
  });
});

it('is INEXACT when an uncommitted tombstone has taken a committed value with it', async () => {
  const { rig, compactUntil } = await compacting(100);
  const run = await rig.start();
  await run.snapshot();
  await run.write({ a: 1 }).light();
  await run.write({ a: undefined }).flush();
  await compactUntil((records) => records.length === 0);
  await expect(rig.peek()).rejects.toThrow(coded('INEXACT'));
});

it('never brings back a key whose tombstone has expired since the snapshot', async () => {
  const { rig, compactUntil } = await compacting(100);
  const off = await rig.start({ changelog: undefined });
  await off.write({ older: 'than the log' }).snapshot();
  const run = await rig.start();
  await run.write({ a: 1, b: 1 }).snapshot();
  await run.write({ a: undefined }).light();
  await compactUntil((records) => records.length === 1);
  await run.light();
  await expect(rig.peek()).rejects.toThrow(coded('INEXACT', /tombstones/));
});
