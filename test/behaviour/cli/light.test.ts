import { readdirSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { copyCheckpoint, fileChangelog, openJob, readCheckpoint } from 'keygroups';
import { coded } from '../../support/coded.js';
import { tempDir } from '../../support/temp-dir.js';
import {
  contentsOf,
  expectFailure,
  flipByte,
  json,
  keygroups,
  runningJob,
  testBackend,
  uploadsOf,
} from '../../support/cli.js';

/** `clicks` holds 1 for ada in the snapshot, 2 in the light checkpoint, and a third value that is not committed. */
async function lightCheckpoint() {
  const logDir = tempDir();
  const { store, job, backend } = await runningJob({}, { changelog: fileChangelog(logDir) });
  backend.value('clicks').set('ada', 1);
  const snapshot = await job.checkpoint([backend]);
  backend.value('clicks').set('ada', 2);
  const light = await job.checkpoint([backend], { light: true, offsets: { in: '2' }, meta: 'light' });
  backend.value('clicks').set('ada', 'uncommitted');
  await backend.snapshot({ checkpointId: job.nextCheckpointId(), light: true });
  await Promise.all([backend.close(), job.close()]);
  return { store, logDir, snapshot, light };
}

describe('a light checkpoint', () => {
  it('is never taken for its snapshot, or for an empty one', async () => {
    const { store, snapshot } = await lightCheckpoint();
    const refused = [
      ['get', store, 'clicks', 'ada'],
      ['export', store],
      ['plan', store, '--parallelism', '2'],
      ['copy', store, tempDir()],
    ];
    for (const outcome of await Promise.all(refused.map((args) => keygroups(args)))) {
      expectFailure(outcome, 2, `pass --checkpoint ${snapshot.id}`);
    }
    const shown = await Promise.all(
      ['list', 'inspect', 'verify'].map((command) => keygroups([command, store])),
    );
    for (const outcome of shown)
      expect(outcome).toMatchObject({ code: 0, stdout: expect.stringContaining('light') });
    expect((await json(['export', store, '--checkpoint', `${snapshot.id}`])).value).toBe(1);
  });

  it('is recovered with its snapshot, and damaged with it', async () => {
    const { store, logDir, snapshot, light } = await lightCheckpoint();
    const both = [snapshot.id, light.id];
    rmSync(join(store, 'heads'), { recursive: true });
    const to = tempDir();
    expect((await json(['recover', store, to, '--checkpoint', `${light.id}`])).recovered).toEqual(both);
    const backend = await testBackend({ store: to, changelog: fileChangelog(logDir) });
    expect(backend.value('clicks').get('ada')).toBe(2);

    const object = uploadsOf(snapshot)[0]!;
    flipByte(join(to, object));
    const { stdout } = await keygroups(['verify', to, '--checkpoint', `${light.id}`, '--json']);
    expect(JSON.parse(stdout).damage).toEqual([{ object, fault: 'fails its checksum', checkpoints: both }]);
  });
});

describe('with its changelog named, a light checkpoint', () => {
  it('is read, checked and copied, and nothing is written to its store or changelog', async () => {
    const { store, logDir, light } = await lightCheckpoint();
    const before = [store, logDir].map(contentsOf);
    const named = ['--changelog', logDir];
    expect((await json(['get', store, 'clicks', 'ada', ...named])).value).toBe(2);
    expect((await json(['export', store, ...named])).value).toBe(2);
    expect((await json(['verify', store, ...named])).checkpoints.at(-1)).toMatchObject({
      status: 'intact',
      replayed: true,
    });
    const [same, wider] = [tempDir(), tempDir()];
    await json(['copy', store, same, ...named]);
    await copyCheckpoint({ store, to: wider, keyGroups: 256, fromChangelog: fileChangelog(logDir) });
    for (const copy of [same, wider]) {
      expect(await readCheckpoint(copy)).toMatchObject({
        id: light.id,
        offsets: { in: '2' },
        handles: [{ meta: 'light' }],
      });
      expect((await testBackend({ store: copy })).value('clicks').get('ada')).toBe(2);
    }
    expect([store, logDir].map(contentsOf)).toEqual(before);
  });

  it('is matched with its own changelog, which a module may give', async () => {
    const [{ store, logDir }, other] = [await lightCheckpoint(), await lightCheckpoint()];
    const module = join(tempDir(), 'changelog.mjs');
    const index = new URL('../../../dist/src/index.js', import.meta.url).href;
    writeFileSync(
      module,
      `import { fileChangelog } from '${index}'; export default fileChangelog(${JSON.stringify(logDir)});`,
    );
    const get = ['get', store, 'clicks', 'ada', '--changelog'];
    expect((await json([...get, other.logDir, '--changelog', module], {})).value).toBe(2);
    expectFailure(await keygroups([...get, other.logDir]), 2, 'name the changelog that it uses');
    expectFailure(
      await keygroups([...get, 'kafka://user:secret@broker/topic']),
      2,
      /^(?!.*secret).*\.js module/,
    );
  });

  it('is damaged if its changelog is, and never read as its snapshot', async () => {
    const { store, logDir, snapshot, light } = await lightCheckpoint();
    for (const name of readdirSync(logDir, { recursive: true }) as string[])
      if (!name.startsWith('changelog/') && statSync(join(logDir, name)).isFile())
        flipByte(join(logDir, name));
    const { code, stdout } = await keygroups(['verify', store, '--changelog', logDir, '--json']);
    expect([code, JSON.parse(stdout).damage]).toMatchObject([
      3,
      [{ object: logDir, checkpoints: [light.id] }],
    ]);
    expectFailure(
      await keygroups(['get', store, 'clicks', 'ada', '--changelog', logDir]),
      1,
      `--checkpoint ${snapshot.id}`,
    );
  });

  it('is changed through the changelog, which still holds all the state', async () => {
    const { store, logDir } = await lightCheckpoint();
    expectFailure(await keygroups(['set', store, 'clicks', 'bob', '5', '--force']), 2, '--changelog');
    await json(['set', store, 'clicks', 'bob', '5', '--force', '--changelog', logDir]);
    expect(await readCheckpoint(store)).toMatchObject({ offsets: { in: '2' }, handles: [{ meta: 'light' }] });
    const backend = await testBackend({ store, changelog: fileChangelog(logDir), cleanStart: true });
    expect(Object.fromEntries(backend.value('clicks').entries())).toEqual({ ada: 2, bob: 5 });
  });
});

it('a change that went round the changelog is never lost to a replay', async () => {
  const changelog = fileChangelog(tempDir());
  const { store, job, backend } = await runningJob({}, { changelog });
  backend.value('clicks').set('ada', 1);
  await job.checkpoint([backend]);
  await Promise.all([backend.close(), job.close()]);
  expect((await keygroups(['set', store, 'clicks', 'ada', '5', '--force'])).stderr).toContain(
    'not in the changelog',
  );

  const replayed = await testBackend({ store, fromChangelog: changelog, cleanStart: true });
  expect(replayed.value('clicks').get('ada')).toBe(5);
  flipByte(join(store, uploadsOf((await readCheckpoint(store))!)[0]!));
  await (await openJob({ store })).close();
  await expect(testBackend({ store, changelog })).rejects.toEqual(coded('CORRUPT'));
});
