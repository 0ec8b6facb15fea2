// Takes state through a chain of restores, each with its own mix of extreme options, in a process of its own.
// Prints each mix before it is tried, so that the last line names the one that ended the process.
//
//   node test/backend/option-sweep.js DIR SEED ROUNDS [MAX_SHARDS]
import assert from 'node:assert/strict';
import { join } from 'node:path';
import fc from 'fast-check';
import { fileChangelog, openBackend, openJob, rangeOf, subtaskOf } from 'keygroups';

const root = process.argv[2];
const [seed, rounds, maxShards = 16] = process.argv.slice(3).map(Number);
const KEYS = Array.from({ length: 300 }, (_, key) => key);
const oneOf = fc.constantFrom;

const jobs = fc.record({ keyGroups: oneOf(1, 3, 128, 32_768), logged: fc.boolean() });
const mixes = fc.record({
  parallelism: oneOf(1, 2, 3),
  shards: oneOf(1, 2, 7, maxShards),
  memoryBytes: oneOf(2 ** 16, 2 ** 16 + 1, 1e6, 2 ** 31, 2 ** 32, 2 ** 36, Number.MAX_SAFE_INTEGER),
  writeBackRows: oneOf(0, 1, 2 ** 24),
  strategy: oneOf('auto', 'merge', 'copy'),
  clip: oneOf('point', 'range'),
  overlapThreshold: oneOf(undefined, 0, 1),
  workers: oneOf(1, 2),
  cleanStart: fc.boolean(),
  lazy: fc.boolean(),
});

const [{ keyGroups, logged }] = fc.sample(jobs, { seed, numRuns: 1 });
const store = join(root, 'store');
const changelog = logged ? fileChangelog(join(root, 'log')) : undefined;
const job = await openJob({ store, keyGroups });

// One value in a hundred is too large for the smallest cache.
const valueOf = (key, round) => (round < 0 ? undefined : `${round}`.repeat(key % 100 === 0 ? 20_000 : 50));

for (const [round, mix] of fc.sample(mixes, { seed, numRuns: rounds }).entries()) {
  console.log(JSON.stringify({ keyGroups, logged, ...mix }));
  const { parallelism: asked, ...options } = mix;
  const parallelism = Math.min(asked, keyGroups);
  const backends = [];
  for (let subtask = 0; subtask < parallelism; subtask++) {
    const range = rangeOf(subtask, parallelism, keyGroups);
    const backend = await openBackend({ store, dir: join(root, `${subtask}`), range, changelog, ...options });
    backends.push(backend);
    const state = backend.value('v');
    const keys = KEYS.filter((key) => subtaskOf(key, parallelism, keyGroups) === subtask);
    await state.prefetch(keys);
    for (const key of keys) {
      assert.equal(state.get(key), valueOf(key, round - 1));
      state.set(key, 'overwritten');
      state.set(key, valueOf(key, round));
    }
    assert.equal([...state.entries()].length, keys.length);
  }
  await job.checkpoint(backends, { light: logged && round % 2 === 1 });
  await Promise.all(backends.map((backend) => backend.close()));
}
await job.close();
console.log('done');
