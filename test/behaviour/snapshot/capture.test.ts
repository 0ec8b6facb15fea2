import { setImmediate } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { type Checkpoint, keyGroupOf, rangeOf } from 'keygroups';
import { type Contents, dataOf, Rig, rows, set } from '../../support/rig.js';

it('cuts exactly at the barrier while RocksDB flushes and compacts without pause', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1000 });
  const versions = [1, 2, 3, 4, 5, 6, 7].map((version) => rows(150, version, 50 * version));
  const contents: Contents = {};
  const samples: [Checkpoint, Contents][] = [];
  const tables = new Set<string>();
  let latest!: Checkpoint;
  for (let round = 0; round < 120; round++) {
    Object.assign(
      contents,
      set(backend, { ...versions[round % 7], round: String(round), [`only ${round}`]: 'x' }),
    );
    latest = await job.checkpoint([backend]);
    for (const name of dataOf(latest, 'sst')) tables.add(name);
    if (round % 12 === 11) samples.push([latest, { ...contents }]);
  }
  expect(tables.size - dataOf(latest, 'sst').length).toBeGreaterThan(10); // Compacted away.
  for (const [checkpoint, expected] of samples) expect(await rig.restore(checkpoint)).toEqual(expected);
});

it('cuts between the batches of a background clip', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start({ retain: 1000 });
  const contents = Object.fromEntries(Array.from({ length: 20_000 }, (_, key) => [String(key), 'x']));
  set(backend, contents);
  await job.checkpoint([backend]);
  const range = rangeOf(0, 16);
  const [clipped, rest] = [
    await rig.backend({ range }),
    await rig.backend({ range: { start: range.end, end: 128 }, clip: 'range' }),
  ];
  const key = Object.keys(contents).find((candidate) => keyGroupOf(candidate) < range.end)!;
  const idle = clipped.idle();
  const duringClip: [Checkpoint, string][] = [];
  let round = 0;
  do {
    set(clipped, { [key]: String(++round) });
    duringClip.push([await job.checkpoint([clipped, rest]), String(round)]);
    await setImmediate();
  } while (clipped.stats().clipping && round < 900);
  await idle;
  const share = Object.fromEntries(
    Object.entries(contents).filter(([owned]) => keyGroupOf(owned) < range.end),
  );
  for (const [checkpoint, value] of duringClip.slice(-5)) {
    expect(await rig.restore(checkpoint, { range })).toEqual({ ...share, [key]: value });
  }
});
