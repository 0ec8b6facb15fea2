// Faults in rescaling that other engines shipped. Each test is named after the public report.
import { join } from 'node:path';
import { expect, it } from 'vitest';
import { type Backend, type BackendOptions, keyGroupOf, rangeOf, subtaskOf } from 'keygroups';
import { parseHandle } from '../../../src/format/handle.js';
import { bytesUnder, fill, Rig, rows, set } from '../../support/rig.js';

function open(
  rig: Rig,
  parallelism: number,
  options: Partial<BackendOptions>,
  keyGroups = 128,
): Promise<Backend[]> {
  return Promise.all(
    Array.from({ length: parallelism }, (_, subtask) =>
      rig.backend({ ...options, range: rangeOf(subtask, parallelism, keyGroups) }),
    ),
  );
}

it.each(['auto', 'merge'] as const)(
  'risingwavelabs/risingwave#5567: no stale key returns on the old directory (%s)',
  async (strategy) => {
    const rig = new Rig();
    const { job, backend, dir } = await rig.start();
    const contents = await fill(backend);
    await job.checkpoint([backend]);
    await backend.close();
    const halves = await open(rig, 2, { strategy });
    for (const [index, key] of Object.keys(contents).slice(0, 200).entries()) {
      const state = halves[subtaskOf(key, 2)]!.value('v');
      if (index % 2 === 0) state.set(key, (contents[key] = 'updated'));
      else {
        state.delete(key);
        delete contents[key];
      }
    }
    await job.checkpoint(halves);
    expect(await rig.restore(undefined, { dir, strategy })).toEqual(contents);
  },
);

it.each(['point', 'range'] as const)(
  'facebook/rocksdb#11811: keys and tombstones at the edges of every key group survive 3, 7, 2 (%s)',
  async (clip) => {
    const keyGroups = 300;
    // Integers sort first and bytes last, so these are near the lowest and the highest key of each group.
    const edges = new Map<string, bigint | Uint8Array>();
    for (let n = 0; edges.size < 4 * keyGroups; n++) {
      for (const key of [
        -(2n ** 63n) + BigInt(n),
        Uint8Array.of(255, 255, 255 - (n >> 8), 255 - (n & 255)),
      ]) {
        const slot = `${keyGroupOf(key, keyGroups)} ${typeof key}`;
        const free = [`${slot} 0`, `${slot} 1`].find((name) => !edges.has(name));
        if (free) edges.set(free, key);
      }
    }
    const rig = new Rig();
    const job = await rig.job({ keyGroups });
    const model = new Map<string, string>();
    for (const [round, parallelism] of [3, 7, 2, 1].entries()) {
      const backends = await open(rig, parallelism, { clip, strategy: 'merge' }, keyGroups);
      const found = backends.flatMap((backend) => [...backend.value<string>('v').entries()]);
      expect(found.map(([key, value]) => `${String(key)} ${value}`).sort()).toEqual(
        [...model].map((entry) => entry.join(' ')).sort(),
      );
      for (const [index, key] of [...edges.values()].entries()) {
        const state = backends[subtaskOf(key, parallelism, keyGroups)]!.value('v');
        const value = String(round).repeat(1000);
        if (round === 0 || (index + round) % 3 === 0) {
          state.set(key, value);
          model.set(String(key), value);
        } else if ((index + round) % 3 === 1) {
          state.delete(key);
          model.delete(String(key));
        }
      }
      await job.checkpoint(backends);
    }
  },
);

it('apache/flink#24367: after a scale-out, a backend that writes nothing holds its share and its boundary shards', async () => {
  const rig = new Rig();
  const job = await rig.job();
  const sizing = { shards: 16, memoryBytes: 2 ** 20 };
  const whole = await rig.backend(sizing);
  set(whole, rows(8000));
  const shards = parseHandle((await job.checkpoint([whole])).handles[0]).shards;
  const range = rangeOf(1, 3);
  const files = shards
    .filter((shard) => shard.range.start < range.end && shard.range.end > range.start)
    .flatMap((shard) => [...shard.tables, ...shard.logs]);
  const allowed = files.reduce((sum, { size }) => sum + size, 0);
  const dir = rig.dir();
  const third = await rig.backend({ ...sizing, dir, range });
  await third.idle();
  expect(third.stats().tableBytes).toBeLessThanOrEqual(1.1 * allowed);
  await third.close();
  expect(bytesUnder(join(dir, 'keygroups-local', 'cache'))).toBeLessThanOrEqual(1.01 * allowed);
  expect(bytesUnder(dir)).toBeLessThan(0.5 * (await job.latest())!.bytes);
});
