// `npm run soak` runs many more of the random histories.
import { describe, expect, it } from 'vitest';
import type { Block, Layout, Step, Write } from './histories.js';
import type { StepOf } from './mirror.js';
import { NAMES } from './model.js';
import { PATHS, type Path, replay } from './replay.js';
import { MODES, search, SETTINGS } from './search.js';

const seed = Number(process.env.KEYGROUPS_TEST_SEED ?? 1);
const thorough = process.env.CI === 'true';
const runs = Number(process.env.KEYGROUPS_TEST_RUNS ?? 1);
/** Every third still has each number of key groups, and each way to restore. */
const settings = SETTINGS.filter(
  (_, index) => thorough || (index + Math.floor(index / MODES.length)) % 3 === 0,
);

it.each(settings)(
  'equals the model in random histories on $keyGroups key groups, under $strategy with $clip clipping',
  (setting) => search(setting, seed, runs),
  120_000 * runs,
);

describe('a scripted history', () => {
  const everyKind = (keys: number): Block[] =>
    Object.entries(NAMES).map(([kind, [name]]) => ({
      kind: kind as Block['kind'],
      name,
      key: 0,
      keys,
      slot: 0,
      slots: 1,
    }));
  const put = (keys: number, bytes: number, ttlMs?: number): Step[] =>
    everyKind(keys).map((block) => ({ do: 'put', ...block, bytes, ttlMs }));
  const remove = (keys: number): Step[] => everyKind(keys).map((block) => ({ do: 'delete', ...block }));
  const layout = (parallelism: number, options: Partial<Layout> = {}): Layout => ({
    parallelism,
    shards: 1,
    memoryBytes: 2 ** 16,
    ...options,
  });
  const rescale = (parallelism: number, options?: Partial<Layout>): Step[] => [
    { do: 'checkpoint', meanwhile: [] },
    { do: 'restart', layout: layout(parallelism, options), verify: true },
  ];

  const replace = (how: 'idle' | 'compact' | 'arrive', ...meanwhile: Step[]): Step => ({
    do: how,
    kind: 'value',
    name: NAMES.value[0],
    key: 0,
    meanwhile,
  });

  const inPlace = (stripes: number[], options?: Partial<StepOf<'rescale'>>): Step => ({
    do: 'rescale',
    kind: 'value',
    name: NAMES.value[0],
    key: 0,
    stripes,
    meanwhile: put(30, 10) as Write[],
    ...options,
  });

  it('takes every path of the engine, whatever the seed', async () => {
    const steps: Step[] = [
      ...put(1000, 1200),
      // Compactions run in their own time, and only the handle of a shard that was written shows them.
      { do: 'repeat', steps: [...put(10, 1200), { do: 'checkpoint', meanwhile: [] }], until: 'compaction' },
      ...rescale(2),
      replace('idle'),
      ...rescale(1),
      ...put(600, 10, 5),
      { do: 'tick', ms: 5 },
      ...put(1000, 10, 5).slice(2),
      ...rescale(3, { strategy: 'merge', overlapThreshold: 0 }),
      ...rescale(2, { strategy: 'merge', clip: 'range' }),
      ...put(300, 1200),
      ...remove(100),
      replace('compact', ...put(50, 100), { do: 'checkpoint', meanwhile: [] }, ...remove(20)),
      ...rescale(2, { lazy: true, cleanStart: true }),
      ...remove(200),
      ...put(30, 10),
      ...rescale(1, { lazy: true, cleanStart: true }),
      replace('arrive', ...put(40, 10), { do: 'checkpoint', meanwhile: [] }),
      replace('idle', ...remove(10)),
      inPlace([0, 1, 0]),
      inPlace([1, 0], { fault: 'no checkpoint' }),
      inPlace([1, 0], { afterPrepare: [], fault: 'abort' }),
      inPlace([0, 1, 0], { afterPrepare: [] }),
      ...rescale(2, { strategy: 'merge', clip: 'range', overlapThreshold: 0 }),
    ];
    expect(await replay(128, { layout: layout(1), steps })).toEqual(new Set<Path>(PATHS));
  });

  it.each(MODES.filter(({ strategy }) => strategy !== 'copy'))(
    'does not bring back keys that were deleted while another subtask owned them, under $strategy with $clip clipping',
    async (mode) => {
      // The second life ends before its background clipping starts, so both halves keep all their strays.
      const steps = [...put(200, 10), ...rescale(2), ...remove(150), ...rescale(1, mode)];
      expect(await replay(128, { layout: layout(1), steps })).toContain('merge');
    },
  );
});
