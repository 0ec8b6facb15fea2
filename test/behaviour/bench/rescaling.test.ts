import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { ListObjectsV2Command, PutObjectCommand } from '@aws-sdk/client-s3';
import { describe, expect, it } from 'vitest';
import { freshBucket, hasMinio, minioEnv } from '../../support/minio.js';
import { runNode } from '../../support/run-node.js';
import { tempDir } from '../../support/temp-dir.js';

const MAIN = 'dist/bench/main.js';
const SMALL = [MAIN, '--keys', '2k', '--rate', '200'];

describe('npm run bench', () => {
  it('prints tables that fit a terminal, draws its chart, and leaves nothing else', async () => {
    const dir = tempDir();
    const chart = ['--chart', join(dir, 'live.svg'), '--seconds', '1'];
    const flags = ['--rescale', '1:2', '--method', 'live,warmed', '--dir', dir];
    const { status, stdout } = await runNode([...SMALL, ...flags, ...chart]);
    expect(status).toBe(0);
    expect(stdout.split('\n').filter((line) => line.length > 110)).toEqual([]);
    expect(stdout).toMatch(/^2,000 +1→2 +live +[1-9].*\n2,000 +1→2 +warmed +[1-9]/m);
    expect(stdout).toMatch(/Over warmed.*\n2,000 +1→2 +\d/);
    expect(readFileSync(join(dir, 'live.svg'), 'utf8')).toMatch(/In place.*Restart, warmed/s);
    expect(readdirSync(dir)).toEqual(['live.svg']);
  });

  it('shows that assign downloads less than even ranges', async () => {
    const { stdout } = await runNode([MAIN, 'assign', '--keys', '2k', '--rescale', '3:4', '--json']);
    const [, groups, megabytes] = JSON.parse(stdout).rows;
    expect(groups['`assign`']).toBe(32);
    expect(megabytes.Ratio).toBeGreaterThan(0);
    expect(megabytes.Ratio).toBeLessThan(1);
  });

  it.skipIf(!hasMinio)("runs in the user's bucket, and removes only its own objects", async () => {
    const { url, bucket: Bucket, prefix, client } = await freshBucket();
    const Key = `${prefix}/data/theirs`;
    await client.send(new PutObjectCommand({ Bucket, Key, Body: 'x' }));
    const { status, stdout } = await runNode(
      [...SMALL, '--rescale', '2:1', '--method', 'lazy', '--store', url],
      minioEnv(),
    );
    expect({ status, stdout }).toEqual({ status: 0, stdout: expect.stringContaining('checkpoints in S3') });
    expect((await client.send(new ListObjectsV2Command({ Bucket }))).Contents).toMatchObject([{ Key }]);
  });
});
