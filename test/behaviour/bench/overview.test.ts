import { readdirSync } from 'node:fs';
import { ListObjectsV2Command, PutObjectCommand } from '@aws-sdk/client-s3';
import { describe, expect, it } from 'vitest';
import { freshBucket, hasMinio, minioEnv } from '../../support/minio.js';
import { runNode } from '../../support/run-node.js';
import { tempDir } from '../../support/temp-dir.js';

const SMALL = ['dist/bench/main.js', '--keys', '2k', '--runs', '1'];

describe('npm run bench', () => {
  it('prints a table that fits a terminal, with bars and a conclusion, and leaves nothing', async () => {
    const dir = tempDir();
    const { status, stdout } = await runNode([...SMALL, '--rescale', '1:2,1:1', '--dir', dir]);
    expect(status).toBe(0);
    expect(stdout.split('\n').filter((line) => line.length > 110)).toEqual([]);
    expect(stdout).toMatch(/1→2 scale-out .*[█▏]/);
    expect(stdout).toMatch(/^For a scale-out, \w+ is fastest/m);
    expect(readdirSync(dir)).toEqual([]);
  });

  it.skipIf(!hasMinio)("runs in the user's bucket, and removes only its own objects", async () => {
    const { url, bucket: Bucket, prefix, client } = await freshBucket();
    const Key = `${prefix}/data/theirs`;
    await client.send(new PutObjectCommand({ Bucket, Key, Body: 'x' }));
    const { status, stdout } = await runNode([...SMALL, '--rescale', '2:1', '--store', url], minioEnv());
    expect({ status, stdout }).toEqual({ status: 0, stdout: expect.stringContaining('checkpointed to S3') });
    expect((await client.send(new ListObjectsV2Command({ Bucket }))).Contents).toMatchObject([{ Key }]);
  });
});
