import { execFile, spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import { expect, it } from 'vitest';
import { passThrough } from '../../support/intercepted-store.js';
import { failure, Rig, set } from '../../support/rig.js';
import { tempDir } from '../../support/temp-dir.js';

const script = fileURLToPath(new URL('../../support/fill-disk.js', import.meta.url));
/** A user namespace lets any user mount a small file system that only the child sees. */
const NAMESPACE = ['--user', '--map-root-user', '--mount'];

async function reportOf(command: string, args: string[]): Promise<{ committed: number }> {
  return JSON.parse((await promisify(execFile)(command, args)).stdout) as { committed: number };
}

it('fails, and keeps its last checkpoint, when a local file can grow no more', async () => {
  const rig = new Rig('directory');
  const limited = [
    '-c',
    'ulimit -f 2048 && exec "$@"',
    'sh',
    process.execPath,
    script,
    rig.raw.location,
    rig.dir(),
  ];
  const report = await reportOf('sh', limited);
  expect(report).toMatchObject({ error: failure('UNAVAILABLE'), retry: 'UNAVAILABLE' });
  expect(report.committed).toBeGreaterThan(0);
  expect(Object.keys(await rig.restore())).toHaveLength(report.committed);
});

it.for(['store', 'local directory'])(
  'fails on a full disk under the %s, and goes on once there is room',
  async (full, { skip }) => {
    const [small, roomy] = [tempDir(), tempDir()];
    const mount = `mount -t tmpfs -o size=32m tmpfs "$0"`;
    if (spawnSync('unshare', [...NAMESPACE, 'sh', '-c', mount, small]).status !== 0) {
      console.warn(`A full disk under the ${full} was not tested, because this user cannot mount a tmpfs.`);
      skip();
    }
    const places = full === 'store' ? [small, roomy] : [roomy, small];
    const prepare = `${mount} && head -c 28000000 /dev/zero >"$0/ballast" && exec "$@"`;
    const report = await reportOf('unshare', [
      ...NAMESPACE,
      'sh',
      '-c',
      prepare,
      small,
      process.execPath,
      script,
      ...places,
      join(small, 'ballast'),
    ]);
    const { committed } = report;
    expect(report).toMatchObject({
      error: failure('UNAVAILABLE', 'space'),
      retry: 'UNAVAILABLE',
      restored: { offset: committed, rows: committed },
      continued: { offset: committed + 20, rows: committed + 20 },
    });
  },
);

it.each([/^put/, /^create checkpoints/, /^create heads/])(
  'stays usable when the store has no room to %s',
  async (call) => {
    const rig = new Rig();
    const { job, backend } = await rig.start();
    const contents = set(backend, { a: '1' });
    const full = Object.assign(new Error('no space left on device'), { code: 'ENOSPC' });
    rig.store.intercept = (made, effect) => (call.test(made) ? Promise.reject(full) : effect());
    await expect(job.checkpoint([backend])).rejects.toMatchObject(
      failure('UNAVAILABLE', 'free some disk space'),
    );
    expect(await rig.retained()).toEqual([]);
    rig.store.intercept = passThrough;
    await job.checkpoint([backend]);
    expect(await rig.restore()).toEqual(contents);
  },
);
