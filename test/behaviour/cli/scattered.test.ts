// Every command, on a checkpoint whose subtasks own several ranges each and were rescaled in place.
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import {
  assign,
  assignmentOf,
  fileChangelog,
  keyGroupOf,
  openJob,
  planRestore,
  rangeOf,
  rangesOf,
  readCheckpoint,
  subtaskOf,
} from 'keygroups';
import { json, keygroups, parseLines, testBackend } from '../../support/cli.js';
import { tempDir } from '../../support/temp-dir.js';

const BEFORE = [1, 1, 0, 3, 3, 0, 0, 1];
/** Subtask 2 owns nothing, the others are not in key-group order, and the cell [0, 4) has a gap for subtask 1. */
const AFTER = [1, 3, 1, 0, 3, 0, 1, 0];
const KEYS = Array.from({ length: 40 }, (_, index) => `key ${index}`);
const CLICKS = Object.fromEntries(KEYS.map((key) => [key, 2]));

async function scatteredStore(light: boolean) {
  const [store, logDir] = [tempDir(), tempDir()];
  const changelog = light ? fileChangelog(logDir) : undefined;
  const job = await openJob({ store, keyGroups: 8 });
  const backends = await Promise.all(
    [0, 1, 2, 3].map((subtask) => testBackend({ store, changelog, range: rangesOf(subtask, BEFORE) })),
  );
  const commit = async (light: boolean) => {
    const checkpointId = job.nextCheckpointId();
    const snapshots = backends.map((backend, meta) =>
      backend.snapshot({ checkpointId, light, meta, offsets: { in: '7' } }),
    );
    return job.commit(await Promise.all(snapshots));
  };
  for (const key of KEYS) backends[subtaskOf(key, BEFORE)]!.value('clicks').set(key, 1);
  const from = await commit(false);
  for (const [subtask, backend] of backends.entries())
    await backend.rescale({ range: rangesOf(subtask, AFTER), from });
  if (light) await commit(false);
  for (const key of KEYS) backends[subtaskOf(key, AFTER)]!.value('clicks').set(key, 2);
  const checkpoint = await commit(light);
  expect(JSON.stringify(checkpoint)).toContain('"gained"');
  await Promise.all([job, ...backends].map((each) => each.close()));
  return { store, checkpoint, changelog, named: light ? ['--changelog', logDir] : [] };
}

/** The store's latest checkpoint has this state, and each subtask its number, key groups and `meta`. */
async function expectKept(store: string, clicks: object, options = {}): Promise<void> {
  const checkpoint = (await readCheckpoint(store))!;
  expect(assignmentOf(checkpoint)).toEqual(AFTER);
  expect(checkpoint).toMatchObject({
    offsets: { in: '7' },
    handles: [{ meta: 1 }, { meta: 3 }, { meta: 0 }],
  });
  expect(JSON.stringify(checkpoint)).not.toContain('"gained"');
  const backend = await testBackend({ store, ...options });
  expect(Object.fromEntries(backend.value('clicks').entries())).toEqual(clicks);
  await backend.close();
}

describe.each([false, true])('a scattered checkpoint (light: %s)', (light) => {
  it('is listed, inspected, verified and read', async () => {
    const { store, checkpoint, named } = await scatteredStore(light);
    expect((await json(['list', store])).at(-1).id).toBe(checkpoint.id);
    expect((await json(['inspect', store])).operators[0].handles).toMatchObject(
      [1, 3, 0].map((subtask) => ({ subtask, ranges: rangesOf(subtask, AFTER) })),
    );
    expect((await keygroups(['inspect', store])).stdout).toMatch(/\[0, 1\) \[2, 3\) \[6, 7\) +1 /);
    expect((await json(['verify', store, ...named])).ok).toBe(true);
    const lines = parseLines((await keygroups(['export', store, ...named])).stdout);
    expect(lines.map(({ key, value }) => `${key}=${value}`).sort()).toEqual(
      KEYS.map((key) => `${key}=2`).sort(),
    );
    for (const subtask of [0, 1, 3]) {
      const key = KEYS.find((key) => subtaskOf(key, AFTER) === subtask)!;
      expect((await json(['get', store, 'clicks', key, ...named])).value).toBe(2);
    }
  });

  it.each([
    ['set', (key: string) => ['clicks', key, '5'], 5],
    ['delete', (key: string) => ['clicks', key], undefined],
    ['compact', () => ['--drop-older'], 2],
  ])('keeps its subtasks through %s and gc', async (command, argsOf, value) => {
    const { store, changelog, named } = await scatteredStore(light);
    const key = KEYS.find((key) => keyGroupOf(key, 8) === 1)!; // In a gap of the first handle.
    await json([command, store, ...argsOf(key), '--force', ...named]);
    await json(['gc', store, '--force']);
    await expectKept(store, { ...CLICKS, [key]: value });
    if (light)
      await expectKept(store, { ...CLICKS, [key]: value }, { fromChangelog: changelog, cleanStart: true });
  });

  it('keeps its subtasks through copy and recover', async () => {
    const { store, changelog, named } = await scatteredStore(light);
    const [copy, wider, recovered] = [tempDir(), tempDir(), tempDir()];
    await json(['copy', store, copy, ...named]);
    await expectKept(copy, CLICKS);

    await json(['copy', store, wider, '--key-groups', '6', ...named]);
    const rekeyed = (await readCheckpoint(wider))!;
    expect(assignmentOf(rekeyed)).toEqual([1, 1, 3, 3, 0, 0]);
    expect(rekeyed.handles.map(({ meta }) => meta)).toEqual([1, 3, 0]);
    expect(Object.fromEntries((await testBackend({ store: wider })).value('clicks').entries())).toEqual(
      CLICKS,
    );

    rmSync(join(store, 'heads'), { recursive: true });
    await json(['recover', store, recovered]);
    await expectKept(recovered, CLICKS, { fromChangelog: changelog });
  });
});

describe('plan says what would move', () => {
  it("from the checkpoint's own assignment", async () => {
    const { store, checkpoint } = await scatteredStore(false);
    const moved = (to: readonly number[]) => {
      const gained = to.map((subtask, group) => (subtask === AFTER[group] ? 9 : subtask));
      const plans = [0, 1, 2, 3].map((subtask) => planRestore(checkpoint, rangesOf(subtask, gained)));
      return plans.reduce((sum, { bytes }) => sum + bytes, 0);
    };
    expect((await json(['plan', store, '--parallelism', '4'])).moves).toEqual([
      {
        operator: 'default',
        even: { keyGroups: 7, bytes: moved([0, 0, 1, 1, 2, 2, 3, 3]) },
        assign: { keyGroups: 2, bytes: moved(assign({ parallelism: 4, from: AFTER })) },
      },
    ]);
    const { stdout } = await keygroups(['plan', store, '--parallelism', '4']);
    expect(stdout).toMatch(/default +7 key groups, [1-9].*B +2 key groups, [1-9].*B\n/);
  });

  it('which is nothing for the same even ranges, in whatever order they were committed', async () => {
    const store = tempDir();
    const job = await openJob({ store });
    await job.checkpoint(
      await Promise.all([1, 0].map((subtask) => testBackend({ store, range: rangeOf(subtask, 2) }))),
    );
    await job.close();
    const nothing = { keyGroups: 0, bytes: 0 };
    expect((await json(['plan', store, '--parallelism', '2'])).moves).toMatchObject([
      { even: nothing, assign: nothing },
    ]);
  });
});
