// Extreme options and damaged files. Most run in a process of their own, since a failure would end it.
import { execFileSync } from 'node:child_process';
import { appendFileSync, readFileSync, statSync, utimesSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { trimManifest } from '../../../src/rocksdb/database.js';
import { startCluster } from '../../support/cluster.js';
import { packageRoot, runNode } from '../../support/run-node.js';
import { tempDir } from '../../support/temp-dir.js';

/** A program that opens an empty backend with each set of options, and prints how that ended. */
function opening(...optionSets: object[]): string[] {
  const root = tempDir();
  const place = { store: join(root, 'store'), dir: join(root, 'state') };
  const script = `
    import { openBackend } from 'keygroups';
    for (const options of ${JSON.stringify(optionSets)}) {
      await openBackend({ ...${JSON.stringify(place)}, ...options }).then(
        (backend) => backend.close().then(() => console.log('opened')),
        (error) => console.log(error.code, error.message),
      );
    }`;
  return ['--input-type=module', '-e', script];
}

it('opens many shards under the smallest budget', async () => {
  expect(await runNode(opening({ memoryBytes: 2 ** 16, shards: 64 }))).toEqual({
    status: 0,
    stdout: 'opened\n',
    stderr: '',
  });
});

// This seed gives 128 key groups and a changelog.
it('keeps state through restores with mixes of extreme options', async () => {
  expect(await runNode(['test/behaviour/backend/option-sweep.js', tempDir(), '33', '3', '8'])).toEqual({
    status: 0,
    stdout: expect.stringMatching(/^(\{.*\}\n){3}done\n$/),
    stderr: '',
  });
});

function withFewFiles(args: string[]): string {
  const command = ['-c', 'ulimit -n 256 && exec "$@"', 'sh', process.execPath, ...args];
  return String(execFileSync('sh', command, { cwd: packageRoot, timeout: 60_000 }));
}

it('names the limit on open files when no reader thread can start, and prefetches once one can', () => {
  const root = tempDir();
  const script = `
    import { closeSync, openSync } from 'node:fs';
    import { openBackend } from 'keygroups';
    const backend = await openBackend(${JSON.stringify({ store: join(root, 's'), dir: join(root, 'd'), shards: 1 })});
    const files = [];
    try {
      for (;;) files.push(openSync('package.json'));
    } catch {}
    for (const free of [0, 1, 100]) {
      for (const file of files.splice(0, free)) closeSync(file);
      console.log(await backend.value('v').prefetch([1]).then(() => 'loaded', (error) => error.message));
    }
    await backend.close();`;
  expect(withFewFiles(['--input-type=module', '-e', script])).toMatch(/^(.*ulimit -n.*\n){2}loaded\n$/);
});

it('names the limit on open files, and can then open fewer shards', () => {
  expect(withFewFiles(opening({ shards: 128 }, { shards: 2 }))).toMatch(
    /^UNAVAILABLE .*ulimit -n.*\nopened\n$/,
  );
});

it('answers exactly or with a typed error, whichever local file is damaged', async () => {
  const { stdout, ...ending } = await runNode(['test/behaviour/backend/damaged-files.js', tempDir()]);
  expect(ending).toEqual({ status: 0, stderr: '' });
  const outcomes = JSON.parse(stdout) as Record<string, Record<string, string>>;
  const unreadable = { prefetch: 'CORRUPT', get: 'CORRUPT', scan: 'CORRUPT', close: 'exact' };
  expect(outcomes).toMatchObject({
    'table overwritten': unreadable,
    'table emptied': unreadable,
    'current overwritten': { snapshot: 'CORRUPT' },
    'current emptied': { snapshot: 'CORRUPT' },
  });
  expect(['exact', 'CORRUPT', 'UNAVAILABLE']).toEqual(
    expect.arrayContaining(Object.values(outcomes).flatMap(Object.values)),
  );
});

describe('the disk that RocksDB reserves for a MANIFEST', () => {
  it('is given back by empty shards and by restored ones', async () => {
    const cluster = await startCluster(1, { shards: 16 });
    const kibibytes = (): number => parseInt(String(execFileSync('du', ['-sk', join(cluster.store, '..')])));
    expect(kibibytes()).toBeLessThan(4096);
    for (let key = 0; key < 200; key++) cluster.backends[0]!.value('v').set(key, key);
    await cluster.rescale(1, { memoryBytes: 2 ** 20 });
    expect(kibibytes()).toBeLessThan(4096);
  });

  it.each([0, 1, 2])('is kept if a compaction appends while question %i is asked', async (question) => {
    const dir = tempDir();
    const manifest = join(dir, 'MANIFEST-000001');
    writeFileSync(join(dir, 'CURRENT'), 'MANIFEST-000001\n');
    writeFileSync(manifest, 'first');
    let asked = 0;
    await trimManifest(dir, () => {
      if (asked++ === question) appendFileSync(manifest, ', second');
      return 0;
    });
    expect(readFileSync(manifest, 'utf8')).toBe('first, second');
  });

  it.each(['num-running-compactions', 'compaction-pending'])('is kept while %s is set', async (busy) => {
    const dir = tempDir();
    const manifest = join(dir, 'MANIFEST-000001');
    writeFileSync(join(dir, 'CURRENT'), 'MANIFEST-000001\n');
    writeFileSync(manifest, 'first');
    utimesSync(manifest, 0, 0); // Truncating would set the time.
    await trimManifest(dir, (name) => Number(name === busy));
    expect(statSync(manifest).mtimeMs).toBe(0);
  });
});
