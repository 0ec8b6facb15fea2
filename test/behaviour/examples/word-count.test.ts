import { readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { listCheckpoints, openBackend } from 'keygroups';
import { describe, expect, it, vi } from 'vitest';
import { startCluster } from '../../support/cluster.js';
import { freshBucket, hasMinio, minioEnv } from '../../support/minio.js';
import { runNode, startNode } from '../../support/run-node.js';
import { tempDir } from '../../support/temp-dir.js';

const MAIN = 'dist/examples/word-count/main.js';

/** The environment that `npm start` has when it is run in `dir`. */
const underNpm = (dir: string) => ({ INIT_CWD: dir, npm_lifecycle_script: `node ${MAIN}` });

describe('the word count', () => {
  it('counts its sample through two rescales in place and two kills, and leaves nothing behind', async () => {
    const TMPDIR = tempDir();
    const { stdout, ...ending } = await runNode([MAIN], { TMPDIR });
    expect(ending).toEqual({ status: 0, stderr: '' });
    expect(stdout.match(/(?<=^Parallelism )\d/gm)).toEqual(['2', '4', '3']);
    expect(stdout.match(/killed with SIGKILL at \d+%/g)).toHaveLength(2);
    for (const line of [
      /\([2-9]\.\d MB\)/,
      /uploaded [1-9]/,
      /started after downloading/,
      /in place from 2 to 4: 64 of 128 groups moved; [1-9][\d,]* records waited for them, while [1-9]/,
      /(found [1-9].* on its disk, downloaded 0 B\n.*){4}/,
      /in place from 4 to 3: 32 of 128 groups moved; [1-9][\d,]* records waited for them, while [1-9]/,
      /^OK: /m,
    ])
      expect(stdout).toMatch(line);
    expect(readdirSync(TMPDIR)).toEqual([]);
  });

  it('takes paths from where npm was run, and does not disturb a job that has the store', async () => {
    const running = await startCluster(1);
    const before = await running.checkpoint();
    const dir = join(running.store, '..');
    writeFileSync(join(dir, 'my text.txt'), 'To be, or not to be');
    writeFileSync(join(dir, 'empty.txt'), '');
    const { stdout } = await runNode([MAIN, '--store', 'store/', 'my text.txt', 'empty.txt'], underNpm(dir));
    expect(stdout).toMatch(/Most frequent: be 2, to 2, not 1, or 1\nOK: /);

    const after = await running.checkpoint();
    expect((await listCheckpoints(running.store)).map(({ id }) => id)).toEqual([before.id, after.id]);
    const store = join(dir, /The checkpoints are in (.*)/.exec(stdout)![1]!);
    const backend = await openBackend({ store, dir: tempDir(), operator: 'count' });
    expect(backend.value('counts').get('be')).toBe(2);
    await backend.close();
  });

  it.skipIf(!hasMinio)('keeps its checkpoints in S3', async () => {
    const { url } = await freshBucket();
    const { stdout, ...ending } = await runNode([MAIN, '--store', url, 'LICENSE'], minioEnv());
    expect(ending).toEqual({ status: 0, stderr: '' });
    expect(stdout).toMatch(new RegExp(`^OK: .*\nThe checkpoints are in ${url}/word-count-`, 'm'));
  });

  it('removes its temporary folder on Ctrl-C', async () => {
    const TMPDIR = tempDir();
    const { child, ended } = startNode([MAIN], { TMPDIR });
    await vi.waitFor(
      () => expect(readdirSync(TMPDIR, { recursive: true }).join()).toContain('count-1'),
      60_000,
    );
    child.kill('SIGINT');
    expect(await ended).toMatchObject({ status: 130, stderr: '' });
    expect(readdirSync(TMPDIR)).toEqual([]);
  });

  it.each([
    [['missing.txt'], 'Cannot read missing.txt: no such file or directory'],
    [['.'], 'Cannot read .: it is a folder; name the files in it'],
    [['--stor', 'x'], "Unknown option '--stor'; see --help"],
    [['--store'], "Option '--store <value>' argument missing; see --help"],
    [['--store', ''], 'The store location is empty; use a path, file:///path or s3://bucket/prefix'],
  ])('answers %j with one line', async (args, line) => {
    expect(await runNode([MAIN, ...args], underNpm(tempDir()))).toEqual({
      status: 1,
      stdout: '',
      stderr: `word-count: ${line}\n`,
    });
  });

  it('explains itself', async () => {
    expect(await runNode([MAIN, '--help'])).toEqual({
      status: 0,
      stdout: expect.stringMatching(/^Usage: npm start/),
      stderr: '',
    });
  });
});
