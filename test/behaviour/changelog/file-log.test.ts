import { readdirSync, readFileSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileChangelog, listCheckpoints, readCheckpoint } from 'keygroups';
import { describe, expect, it } from 'vitest';
import { coded } from '../../support/coded.js';
import { tempDir } from '../../support/temp-dir.js';
import { behaviour } from '../../support/changelog/behaviour.js';
import { conformance } from '../../support/changelog/conformance.js';
import { connect, LOG_ID, makeFileLog, Rig } from '../../support/changelog/rig.js';

describe('conformance', () => conformance(makeFileLog));
describe('backends', () => behaviour(makeFileLog));

const batchesOf = ({ changelog }: Rig): string[] => {
  const folder = join(changelog.location, 'batches-0');
  return readdirSync(folder)
    .sort()
    .map((name) => join(folder, name));
};

describe('the files', () => {
  it('are deleted once no retained checkpoint needs them, without confirm', async () => {
    const rig = new Rig((await makeFileLog(1)).changelog, { retain: 2 });
    const run = await rig.start();
    for (let round = 0; round < 30; round++) {
      run.write({ a: round });
      const options = { checkpointId: run.job.nextCheckpointId(), light: round % 5 > 0, meta: round };
      await run.job.commit([await run.backend.snapshot(options)]);
    }
    await run.close();
    expect(batchesOf(rig)).toHaveLength(9); // Since the older of two snapshots.
    const retained = await Promise.all(
      (await listCheckpoints(rig.store)).map(({ id }) => readCheckpoint(rig.store, id)),
    );
    expect(retained.map((from) => from!.handles[0]!.meta)).toEqual([20, 25, 28, 29]);
    for (const from of retained)
      expect((await rig.peek({ from })).values).toEqual({ a: from!.handles[0]!.meta });
  });

  const damages: Record<string, (path: string, other: string) => void> = {
    missing: (path) => rmSync(path),
    'cut short': (path) => truncateSync(path, 40),
    altered: (path) => writeFileSync(path, readFileSync(path).fill(7, 45, 46)),
    'replaced by another': (path, other) => writeFileSync(path, readFileSync(other)),
  };
  it.each(Object.keys(damages))(
    'give INEXACT if one is %s, and a best effort stops there',
    async (damage) => {
      const rig = new Rig((await makeFileLog(1)).changelog);
      const run = await rig.start();
      await run.snapshot();
      for (const key of ['a', 'b', 'c']) await run.write({ [key]: 1 }).light();
      const [first, second] = batchesOf(rig);
      damages[damage]!(second!, first!);
      await expect(rig.peek()).rejects.toMatchObject({
        code: 'INEXACT',
        cause: coded('CORRUPT', new RegExp(second!)),
      });
      expect((await rig.peek({ bestEffort: true })).values).toEqual({ a: 1 });
    },
  );

  it('give INEXACT if the last is lost, even once another has taken its place', async () => {
    const rig = new Rig((await makeFileLog(1)).changelog);
    const run = await rig.start();
    const from = await run.snapshot();
    await run.write({ a: 1 }).light();
    await run.write({ b: 1 }).light();
    await run.close();
    rmSync(batchesOf(rig).at(-1)!);
    await expect(rig.peek()).rejects.toThrow(coded('INEXACT', /needs offsets \[0, 2\)/));
    await rig.start({ from }); // Its trim appends a batch.
    expect(batchesOf(rig)).toHaveLength(2);
    await expect(rig.peek()).rejects.toThrow(coded('INEXACT', /no longer holds/));
  });

  it('give UNSUPPORTED in a newer format', async () => {
    const rig = new Rig((await makeFileLog(1)).changelog);
    const run = await rig.start();
    await run.snapshot();
    await run.write({ a: 1 }).light();
    const [path] = batchesOf(rig);
    writeFileSync(path!, readFileSync(path!).fill(2, 7, 8));
    await expect(rig.peek()).rejects.toThrow(coded('UNSUPPORTED'));
  });
});

describe('fileChangelog', () => {
  it.each([[''], [7], ['s3://bucket/log'], ['a\0b']])('refuses the path %j', (path) => {
    expect(() => fileChangelog(path as string)).toThrow(coded('INVALID'));
  });

  it('keeps its number of partitions', async () => {
    const path = tempDir();
    expect(() => fileChangelog(path, { partitions: 0 })).toThrow(coded('INVALID'));
    await connect(fileChangelog(path, { partitions: 4 }), LOG_ID);
    expect((await connect(fileChangelog(path))).partitions).toBe(4);
    await expect(connect(fileChangelog(path, { partitions: 2 }))).rejects.toThrow(coded('INVALID', /has 4/));
  });
});
