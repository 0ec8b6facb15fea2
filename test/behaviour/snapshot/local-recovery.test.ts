import {
  appendFileSync,
  mkdirSync,
  readFileSync,
  rmSync,
  statSync,
  symlinkSync,
  truncateSync,
  utimesSync,
  writeFileSync,
} from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { runCountingJob } from '../../support/counting-process.js';
import { cacheOf, contentsOf, failure, fill, Rig, set, snapshot } from '../../support/rig.js';

/** A directory whose backend checkpointed, wrote on, and closed. */
async function stopped() {
  const rig = new Rig();
  const { job, backend, dir } = await rig.start();
  const contents = { ...(await fill(backend)), ...set(backend, { a: 'committed' }) };
  const checkpoint = await job.checkpoint([backend]);
  set(backend, { a: 'lost', b: 'lost' });
  await backend.close();
  return { rig, job, dir, contents, checkpoint, local: join(dir, 'keygroups-local') };
}

it('downloads nothing after a clean stop, and discards the writes after the checkpoint', async () => {
  const { rig, dir, contents, checkpoint } = await stopped();
  const backend = await rig.backend({ dir });
  expect(backend.restored).toMatchObject({ bytesDownloaded: 0, bytesReused: checkpoint.bytes });
  expect(contentsOf(backend)).toEqual(contents);
});

it('keeps the committed files through compactions and uncommitted snapshots, without `confirm`', async () => {
  const { rig, job, dir } = await stopped();
  for (const commits of [false, true]) {
    const backend = await rig.backend({ dir });
    for (let version = 0; version < 5; version++) {
      await fill(backend, version);
      const handle = await snapshot(job, backend);
      if (commits && version === 0) await job.commit([handle]);
    }
    await backend.close();
    const reopened = await rig.backend({ dir });
    expect(reopened.restored.bytesDownloaded).toBe(0);
    await reopened.close();
  }
});

it('downloads nothing after a SIGKILL, nor after a second one', async () => {
  const rig = new Rig();
  const place = { store: rig.dir(), dir: rig.dir() };
  await runCountingJob({ ...place, checkpoints: 4, ending: 'hang in upload' });
  for (const ending of ['flush and hang', 'exit'] as const) {
    const events = await runCountingJob({ ...place, checkpoints: 0, ending });
    expect(events).toContainEqual({ event: 'restored', offset: 4 * 301 + 3 * 37, bytesDownloaded: 0 });
  }
});

it('downloads everything under `cleanStart`, and restores nothing under `from: null`', async () => {
  const { rig, dir, checkpoint } = await stopped();
  const backend = await rig.backend({ dir, cleanStart: true });
  expect(backend.restored).toMatchObject({ bytesDownloaded: checkpoint.bytes, bytesReused: 0 });
  await backend.close();
  expect(await rig.restore(undefined, { dir, from: null })).toEqual({});
});

function flipByte(path: string): void {
  const bytes = readFileSync(path);
  bytes[bytes.length >> 1]! ^= 1;
  writeFileSync(path, bytes);
}

function replace(path: string, make: (path: string) => void): void {
  rmSync(path, { recursive: true, force: true });
  make(path);
}

const withFolder = (path: string): void =>
  replace(path, () => mkdirSync(join(path, 'inner'), { recursive: true }));
const withGarbage = (path: string): void => replace(path, () => writeFileSync(path, 'garbage'));

describe('damage between runs costs at most a download', () => {
  it.each<[string, (path: string) => void]>([
    ['deleted', (path) => rmSync(path)],
    ['truncated', (path) => truncateSync(path, 100)],
    ['lengthened', (path) => appendFileSync(path, 'more')],
    ['altered', flipByte],
    [
      'altered under the same modification time',
      (path) => {
        const { atime, mtimeMs } = statSync(path);
        flipByte(path);
        utimesSync(path, atime, mtimeMs / 1000);
      },
    ],
    ['replaced by folders', withFolder],
  ])('when the cached files are %s', async (_, damage) => {
    const { rig, dir, contents } = await stopped();
    cacheOf(dir).forEach((path) => damage(path));
    expect(await rig.restore(undefined, { dir })).toEqual(contents);
    expect((await rig.backend({ dir })).restored.bytesDownloaded).toBe(0);
  });

  it.each<[string, string, (path: string) => void]>([
    ['cache/seal', 'garbage', withGarbage],
    ['cache/seal', 'a folder', withFolder],
    ['cache', 'a file', withGarbage],
    ['work', 'a file', withGarbage],
    ['lock', 'a file', withGarbage],
    ['lock/CURRENT', 'garbage', withGarbage],
    ['lock/CURRENT', 'gone', (path) => rmSync(path)],
    ['lock/CURRENT', 'a folder', withFolder],
    ['lock/LOCK', 'a folder', withFolder],
  ])('when %s is %s', async (name, _, damage) => {
    const { rig, dir, local, contents } = await stopped();
    damage(join(local, name));
    expect(contentsOf(await rig.backend({ dir }))).toEqual(contents);
    await expect(rig.backend({ dir })).rejects.toMatchObject(failure('BUSY'));
  });
});

it('never deletes or writes to files that are not ours', async () => {
  const { rig, job, dir, local, contents } = await stopped();
  const foreign = [join(dir, '000004.sst'), join(local, 'notes'), join(local, 'cache', '000004.sst')];
  for (const path of foreign) writeFileSync(path, 'mine');
  replace(cacheOf(dir, '.log')[0]!, (path) => symlinkSync(foreign[0]!, path));
  expect(await rig.restore(undefined, { dir })).toEqual(contents);
  const backend = await rig.backend({ dir, cleanStart: true });
  await fill(backend, 1);
  await job.checkpoint([backend]);
  await backend.close();
  expect(foreign.map((path) => readFileSync(path, 'utf8'))).toEqual(['mine', 'mine', 'mine']);
});
