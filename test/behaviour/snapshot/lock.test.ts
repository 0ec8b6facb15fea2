import { fork } from 'node:child_process';
import { once } from 'node:events';
import { symlinkSync } from 'node:fs';
import { fileURLToPath } from 'node:url';
import { Worker } from 'node:worker_threads';
import { expect, it, onTestFinished } from 'vitest';
import { warm } from 'keygroups';
import { failure, fill, Rig, set } from '../../support/rig.js';

const script = fileURLToPath(new URL('../../support/hold-directory.js', import.meta.url));

type Holder = (store: string, dir: string) => Promise<{ said: unknown; end: () => Promise<unknown> }>;

const inProcess: Holder = async (store, dir) => {
  const child = fork(script, [store, dir], { execArgv: [] });
  const exited = once(child, 'exit');
  const end = (): Promise<unknown> => (child.kill('SIGKILL'), exited);
  onTestFinished(() => end().then(() => {}));
  return { said: (await once(child, 'message'))[0], end };
};

const inThread: Holder = async (store, dir) => {
  const worker = new Worker(script, { argv: [store, dir], execArgv: [] });
  onTestFinished(() => worker.terminate().then(() => {}));
  return { said: (await once(worker, 'message'))[0], end: () => worker.terminate() };
};

it('is BUSY for a second user, by any path, and leaves the first unharmed', async () => {
  const rig = new Rig();
  const { job, backend, dir } = await rig.start();
  const contents = await fill(backend);
  const alias = rig.dir();
  symlinkSync(dir, alias);
  await expect(rig.backend({ dir })).rejects.toMatchObject(failure('BUSY', dir));
  await expect(rig.backend({ dir: alias, cleanStart: true })).rejects.toMatchObject(failure('BUSY', alias));
  await expect(warm({ store: rig.raw, dir })).rejects.toMatchObject(failure('BUSY', dir));
  await job.checkpoint([backend]);
  await backend.close();
  expect(await rig.restore(undefined, { dir })).toEqual(contents);
});

it('gives a new directory to exactly one of several that race for it', async () => {
  const rig = new Rig();
  const dir = rig.dir();
  const outcomes = [1, 2, 3, 4].map(() =>
    rig.backend({ dir }).then(
      () => 'open',
      (error: { code: string }) => error.code,
    ),
  );
  expect((await Promise.all(outcomes)).sort()).toEqual(['BUSY', 'BUSY', 'BUSY', 'open']);
});

it('is BUSY for another process even after a refusal in this one', async () => {
  const rig = new Rig('directory');
  const { dir } = await rig.start();
  // Closing any descriptor of a file drops the process's POSIX locks on it.
  expect((await inThread(rig.raw.location, dir)).said).toBe('BUSY');
  expect((await inProcess(rig.raw.location, dir)).said).toBe('BUSY');
});

it.each([
  ['process', inProcess],
  ['thread', inThread],
])('is BUSY while another %s holds it, and free once that is killed', async (_, holder) => {
  const rig = new Rig('directory');
  const { job, backend } = await rig.start();
  const contents = set(backend, { a: '1' });
  await job.checkpoint([backend]);
  const dir = rig.dir();
  const { said, end } = await holder(rig.raw.location, dir);
  expect(said).toBe('open');
  await expect(rig.backend({ dir })).rejects.toMatchObject(failure('BUSY'));
  await end();
  expect(await rig.restore(undefined, { dir })).toEqual(contents);
});
