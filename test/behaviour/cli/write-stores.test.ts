import { existsSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { listCheckpoints, s3Store } from 'keygroups';
import { headName, newDataName } from '../../../src/format/objects.js';
import {
  contentsOf,
  expectFailure,
  flipByte,
  json,
  keygroups,
  runningJob,
  testBackend,
  threeCheckpoints,
  uploadsOf,
} from '../../support/cli.js';
import { freshBucket, hasMinio, minioEnv } from '../../support/minio.js';
import { tempDir } from '../../support/temp-dir.js';

describe('every command but gc --force', () => {
  it('leaves the store as it is, and never fences its job', async () => {
    const { store, job, backend } = await threeCheckpoints();
    const before = contentsOf(store);
    const outcomes = await Promise.all(
      [
        ['list', store],
        ['inspect', store],
        ['verify', store],
        ['plan', store, '--parallelism', '2'],
        ['get', store, 'clicks', 'ada'],
        ['export', store],
        ['copy', store, tempDir()],
        ['recover', store, tempDir()],
        ['gc', store, '--dry-run', '--force'],
      ].map((args) => keygroups(args)),
    );
    expect(outcomes.filter(({ code }) => code !== 0)).toEqual([]);
    expectFailure(await keygroups(['gc', store]), 2, /would fence .* --force/);
    expect(contentsOf(store)).toEqual(before);
    await expect(job.checkpoint([backend])).resolves.toMatchObject({ offsets: { 'events/0': '3' } });
  });
});

describe('gc', () => {
  it('deletes what the dry run listed, and fences the job', async () => {
    const { store, job, backend, ids } = await threeCheckpoints();
    const [orphan, upload] = [newDataName(ids[0]!, 'sst'), newDataName(ids[2]! + 1, 'sst')];
    for (const name of [orphan, upload, 'data/notes.txt']) writeFileSync(join(store, name), '12345');

    expect(await json(['gc', store, '--dry-run'])).toEqual({
      dryRun: true,
      objects: 2,
      bytes: 10,
      garbage: [
        { object: orphan, bytes: 5, uncommitted: false },
        { object: upload, bytes: 5, uncommitted: true },
      ],
    });
    // The third is the head that it replaces.
    expect(await json(['gc', store, '--force'])).toMatchObject({ dryRun: false, objects: 3 });
    expect([orphan, upload, 'data/notes.txt'].filter((name) => existsSync(join(store, name)))).toEqual([
      'data/notes.txt',
    ]);
    expect((await json(['verify', store])).checkpoints).toEqual(ids.map((id) => ({ id, status: 'intact' })));
    await expect(job.checkpoint([backend])).rejects.toMatchObject({ code: 'FENCED' });
  });
});

describe('copy', () => {
  it('makes a savepoint that stands alone, and never overwrites one', async () => {
    const { store, checkpoints, ids } = await threeCheckpoints();
    const to = join(tempDir(), 'savepoint');
    const copied = await json(['copy', store, to, '--checkpoint', `${ids[1]}`]);
    expect(copied).toEqual({ checkpointId: ids[1], to, bytes: checkpoints[1]!.bytes });
    expectFailure(await keygroups(['copy', store, to]), 2, 'is not an empty store');
    rmSync(store, { recursive: true });
    expect((await testBackend({ store: to })).value('clicks').get('ada')).toBe(2);
  });
});

describe('recover', () => {
  it('copies the intact checkpoints of a store whose head is damaged', async () => {
    const { store, checkpoints, ids } = await threeCheckpoints();
    const bad = uploadsOf(checkpoints[2]!)[0]!;
    flipByte(join(store, headName(ids[2]!)));
    flipByte(join(store, bad));
    expectFailure(await keygroups(['list', store]), 3, 'keygroups recover');

    const to = tempDir();
    const { code, stdout, stderr } = await keygroups(['recover', store, to]);
    expect(code).toBe(0);
    expect(stdout).toContain(`Left out ${ids[2]}, because:\n  ${bad} fails its checksum`);
    expect(stderr).toContain(`may never have been told that checkpoint ${ids[1]} was committed`);
    expect((await listCheckpoints(to)).map(({ id }) => id)).toEqual(ids.slice(0, 2));

    const { job, backend } = await runningJob({ store: to });
    expect(backend.value('clicks').get('ada')).toBe(2);
    expect((await job.checkpoint([backend])).id).toBeGreaterThan(ids[2]!);
  });

  it('never works in place, and writes nothing if no checkpoint is intact', async () => {
    const { store, checkpoints, ids } = await threeCheckpoints();
    rmSync(join(store, 'heads'), { recursive: true });
    const before = contentsOf(store);
    expectFailure(await keygroups(['recover', store, `${store}/`]), 2, 'choose a new location');
    expect(contentsOf(store)).toEqual(before);

    const to = tempDir();
    expect(await json(['recover', store, to, '--checkpoint', `${ids[0]}`])).toEqual({
      to,
      recovered: [ids[0]],
      leftOut: [],
      damage: [],
      retain: 3,
      bytes: checkpoints[0]!.bytes,
    });

    rmSync(join(store, uploadsOf(checkpoints[0]!)[0]!));
    const unused = tempDir();
    expectFailure(await keygroups(['recover', store, unused]), 3, 'No checkpoint is intact');
    expect(contentsOf(unused)).toEqual([]);
  });
});

describe.skipIf(!hasMinio)('on S3', () => {
  it('reads, checks, copies, recovers and collects', async () => {
    const bucket = await freshBucket('données 1/clicks');
    const store = s3Store(bucket);
    const { ids } = await threeCheckpoints({ store });
    const options = { env: minioEnv() };
    const { url } = bucket;
    const local = tempDir();
    const root = `s3://${bucket.bucket}`;

    expect(await keygroups(['get', `${url.replace('s3', 'S3')}/`, 'clicks', 'ada'], options)).toEqual({
      code: 0,
      stdout: '3\n',
      stderr: '',
    });
    await json(['copy', url.replace('s3', 's3a'), local], options);
    await json(['copy', local, root], options);
    expect(await json(['export', root], options)).toEqual({ state: 'clicks', key: 'ada', value: 3 });

    await store.delete([headName(ids[2]!)]);
    const verified = await keygroups(['verify', url], options);
    expect(verified).toMatchObject({ code: 3, stdout: expect.stringContaining('heads/ is empty') });
    expect((await json(['recover', url, `${url}-2`], options)).recovered).toEqual(ids);
    expect((await json(['gc', `${url}-2`, '--force'], options)).objects).toBe(1);
  });

  it('names a wrong bucket and a wrong prefix, and creates nothing', async () => {
    const bucket = await freshBucket();
    const options = { env: minioEnv() };
    expectFailure(await keygroups(['list', `s3://${bucket.bucket}-typo/jobs`], options), 1, /bucket/i);
    expectFailure(await keygroups(['gc', bucket.url, '--force'], options), 1, 'holds no store');
    for await (const object of s3Store(bucket).list('epochs')) expect.unreachable(object.name);
  });
});
