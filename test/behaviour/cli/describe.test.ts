import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { keyGroupOf, listCheckpoints, planRestore, rangeOf } from 'keygroups';
import { expectFailure, json, keygroups, runningJob, threeCheckpoints } from '../../support/cli.js';

describe('list', () => {
  it('shows the retained checkpoints, oldest first', async () => {
    const { store, ids } = await threeCheckpoints();
    expect(await json(['list', store])).toEqual(await listCheckpoints(store));
    const { stdout, stderr } = await keygroups(['list', store]);
    expect(stdout.match(/^\d+/gm)).toEqual(ids.map(String));
    expect(stderr).toBe('');
  });

  it('tells a job without checkpoints from a wrong location', async () => {
    const { store } = await runningJob();
    expect(await json(['list', store])).toEqual([]);
    expectFailure(await keygroups(['inspect', store]), 1, 'has committed no checkpoint yet');
  });
});

describe('inspect', () => {
  it('describes the checkpoint that was asked for, without its data', async () => {
    const { store, checkpoints } = await threeCheckpoints();
    rmSync(join(store, 'data'), { recursive: true });
    const { id, createdAt, bytes, bytesUploaded } = checkpoints[1]!;
    const range = { start: 0, end: 128 };
    const sizes = { bytes, bytesUploaded, bytesShared: checkpoints[0]!.bytes };
    expect(await json(['inspect', store, '--checkpoint', `${id}`])).toEqual({
      id,
      createdAt,
      ...sizes,
      keyGroups: 128,
      retain: 3,
      offsets: { 'events/0': '2' },
      operators: [
        {
          name: 'default',
          states: [{ name: 'clicks', kind: 'value', ttl: false, customCodec: false }],
          handles: [{ range, ranges: [range], subtask: 0, shards: 2, objects: 2, ...sizes }],
          sizes: expect.arrayContaining([{ range: { start: 0, end: 8 }, bytes: expect.any(Number) }]),
        },
      ],
    });
    expectFailure(
      await keygroups(['inspect', store, '--checkpoint', '7']),
      1,
      `such as ${checkpoints[0]!.id}`,
    );
  });

  it('draws the longest bar where the hot key is', async () => {
    const { store, job, backend } = await runningJob({}, { shards: 16 });
    for (let key = 0; key < 200; key++) backend.value('small').set(key, key);
    backend.value('big').set('hot', 'x'.repeat(100_000));
    await job.checkpoint([backend]);
    const bars = [...(await keygroups(['inspect', store])).stdout.matchAll(/\[(\d+), \d+\) .* (█+)$/gm)];
    expect(bars).toHaveLength(16);
    const long = bars.filter((bar) => bar[2]!.length > 2).map((bar) => Number(bar[1]));
    expect(long).toEqual([keyGroupOf('hot') & ~7]);
  });
});

describe('plan', () => {
  it("gives each subtask the library's plan, without the data", async () => {
    const { store, checkpoints, ids } = await threeCheckpoints();
    rmSync(join(store, 'data'), { recursive: true });
    const args = ['plan', store, '--parallelism', '3', '--strategy', 'merge', '--shards', '1'];
    const subtasks = [0, 1, 2].map((subtask) => ({
      subtask,
      ...planRestore(checkpoints[2]!, rangeOf(subtask, 3), { strategy: 'merge', shards: 1 }),
    }));
    const bytes = subtasks.reduce((sum, plan) => sum + plan.bytes, 0);
    expect(await json(args)).toEqual({
      checkpointId: ids[2],
      parallelism: 3,
      bytes,
      moves: expect.any(Array),
      subtasks,
    });

    const { stdout } = await keygroups(args);
    expect(stdout).toMatch(/open +\[0, 43\) +\[0, 64\) of handle 0 +0\.67/);
    expect(stdout).toMatch(/merge +\[64, 86\) +\[64, 128\) of handle 0 +0\.34/);
    expectFailure(await keygroups(['plan', store, '--parallelism', '0']), 2, 'from 1 to 128');
  });
});
