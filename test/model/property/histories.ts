// Histories as plain data, and the generator of random ones.
import fc from 'fast-check';
import type { PlanOptions, StateKind } from 'keygroups';
import { AWKWARD_COUNT, NAMES } from './model.js';

export interface Target {
  kind: StateKind;
  name: string;
}

/** `keys` keys from `key` on, and in each of them `slots` fields, items or times from `slot` on. */
export interface Block extends Target {
  key: number;
  keys: number;
  slot: number;
  slots: number;
}

export interface FieldRange {
  start: number | undefined;
  end: number | undefined;
}

export type Write =
  /** `combined` goes through `update` or `pushAll`. */
  | ({ do: 'put'; bytes: number; ttlMs: number | undefined; combined?: boolean } & Block)
  /** Reads under `ttlRefresh: 'read'`. */
  | ({ do: 'refresh'; ttlMs: number } & Block)
  | ({ do: 'clearRange' } & FieldRange & Block)
  | ({ do: 'delete' | 'clear' } & Block)
  | ({ do: 'drop' } & Target);

export interface Layout extends PlanOptions {
  parallelism: number;
  /** The owners of equal stripes of the key groups, modulo the parallelism. Default: one stripe each. */
  stripes?: number[] | undefined;
  memoryBytes: number;
  writeBackRows?: number;
  cleanStart?: boolean;
  /** Its shards stay remote until a step lets them arrive. */
  lazy?: boolean | undefined;
  /** Whether background rebuilds come for a few bytes of garbage. */
  rebuilds?: boolean;
}

/** `meanwhile` is written while the step is in progress. */
export type Step =
  | Write
  | ({
      do: 'read';
      key: number;
      reverse: boolean;
      meanwhile: Write[];
    } & FieldRange &
      Target)
  | ({ do: 'scan'; key: number; meanwhile: Write[] } & Target)
  | { do: 'prefetch'; name: string; keys: number; meanwhile: Write[] }
  | { do: 'fire'; name: string; key: number; time: number; limit: number; meanwhile: Write[] }
  | { do: 'tick'; ms: number }
  | { do: 'ready'; keys: number; meanwhile: Write[] }
  /** Engines are replaced while the steps run, and under a scan of the target that is left open. */
  | ({ do: 'idle' | 'compact' | 'arrive'; key: number; meanwhile: Step[] } & Target)
  | { do: 'repeat'; steps: Step[]; until: 'compaction' }
  | { do: 'checkpoint'; light?: boolean; meanwhile: Write[] }
  /** In place, under a scan of the target that is left open. Of `meanwhile`, only keys that stay are written. */
  | ({
      do: 'rescale';
      stripes: number[];
      key: number;
      light?: boolean;
      /** Written between `prepare` and the barrier. Without it, nothing is prepared. */
      afterPrepare?: Write[] | undefined;
      /** Without its checkpoint it is given up. If it is aborted half way, it is tried again. */
      fault?: 'no checkpoint' | 'abort' | undefined;
      meanwhile: Write[];
    } & Target)
  | { do: 'restart'; layout: Layout; verify: boolean };

export interface History {
  /** Of its changelog. Default: it has none, and no checkpoint is light. */
  logPartitions?: number | undefined;
  layout: Layout;
  steps: Step[];
}

const named = <T extends string>(name: T) => fc.constant(name);
const between = (min: number, max: number) => fc.noBias(fc.integer({ min, max }));
const oneIn = <T>(...values: T[]) => fc.noBias(fc.constantFrom(...values));
const weighted = <T>(...choices: [weight: number, arbitrary: fc.Arbitrary<T>][]) =>
  fc.oneof(...choices.map(([weight, arbitrary]) => ({ weight, arbitrary })));

const target = oneIn<Target>(
  ...Object.entries(NAMES).flatMap(([kind, names]) =>
    names.map((name) => ({ kind: kind as StateKind, name })),
  ),
);
const key = weighted([2, between(0, 3)], [3, between(0, AWKWARD_COUNT)], [1, between(0, 600)]);
const at = <T extends object>(rest: fc.Arbitrary<T>) =>
  fc.tuple(target, rest).map(([a, b]) => ({ ...a, ...b }));

// Wide blocks fill memtables. Deep ones outgrow a cursor's batch, a timer window and the point-delete limit.
const extent = weighted(
  [4, fc.record({ keys: between(1, 3), slots: between(1, 4), bytes: oneIn(0, 5, 60, 9000) })],
  [2, fc.record({ keys: between(20, 600), slots: between(1, 2), bytes: oneIn(30, 400) })],
  [1, fc.record({ keys: between(1, 2), slots: between(30, 1200), bytes: oneIn(5, 100) })],
);
const block = at(fc.tuple(fc.record({ key, slot: key }), extent).map(([a, b]) => ({ ...a, ...b })));

const bound = fc.option(key, { nil: undefined, freq: 2 });

const write = weighted<Write>(
  [
    20,
    fc
      .tuple(block, oneIn(undefined, undefined, 10, 100), fc.boolean())
      .map(([b, ttlMs, combined]) => ({ do: 'put', ...b, ttlMs, combined })),
  ],
  [6, block.map((b) => ({ do: 'delete', ...b }))],
  [3, block.map((b) => ({ do: 'clear', ...b }))],
  [
    3,
    fc
      .tuple(block, oneIn(...NAMES.map), bound, bound)
      .map(([b, name, start, end]) => ({ do: 'clearRange', ...b, kind: 'map', name, start, end })),
  ],
  [3, fc.tuple(block, oneIn(15, 200)).map(([b, ttlMs]) => ({ do: 'refresh', ...b, ttlMs }))],
  [1, at(fc.record({ do: named('drop') }))],
);
const meanwhile = fc.array(write, { maxLength: 3 });

const stripes = fc.array(between(0, 2), { minLength: 1, maxLength: 7 });

const foreground = weighted<Step>(
  [14, write],
  [4, at(fc.record({ do: named('read'), key, start: bound, end: bound, reverse: fc.boolean(), meanwhile }))],
  [2, at(fc.record({ do: named('scan'), key, meanwhile }))],
  [2, fc.record({ do: named('prefetch'), name: oneIn(...NAMES.value), keys: between(1, 700), meanwhile })],
  [
    2,
    fc.record({
      do: named('fire'),
      name: oneIn(...NAMES.timers),
      key,
      time: oneIn(-1, 3, 40, 700, Infinity),
      limit: oneIn(2, 50, 400),
      meanwhile,
    }),
  ],
  [1, fc.record({ do: named('ready'), keys: between(1, 100), meanwhile })],
  [2, fc.record({ do: named('checkpoint'), light: fc.boolean(), meanwhile })],
  [
    2,
    at(
      fc.record({
        do: named('rescale'),
        stripes,
        key,
        light: fc.boolean(),
        afterPrepare: fc.option(meanwhile, { nil: undefined, freq: 2 }),
        fault: oneIn(undefined, undefined, ...(['no checkpoint', 'abort'] as const)),
        meanwhile,
      }),
    ),
  ],
);

// The clock stands still under an open scan, which may or may not show a row that expires on the way.
const work = weighted<Step>(
  [27, foreground],
  [2, fc.record({ do: named('tick'), ms: oneIn(1, 9, 10, 60) })],
  [
    2,
    at(
      fc.record({
        do: oneIn(...(['idle', 'compact', 'arrive'] as const)),
        key,
        meanwhile: fc.array(foreground, { maxLength: 5 }),
      }),
    ),
  ],
);

/** Most restores use `usual`. The others leave strays and tombstones of another kind for it to meet. */
export function histories(keyGroups: number, usual: PlanOptions): fc.Arbitrary<History> {
  const other = fc.record({
    strategy: oneIn(...(['auto', 'merge', 'copy'] as const)),
    clip: oneIn(...(['point', 'range'] as const)),
  });
  const shape = fc.record({
    parallelism: between(1, Math.min(keyGroups, 3)),
    stripes: fc.option(stripes, { nil: undefined, freq: 2 }),
    shards: oneIn(undefined, 1, 1, 2, 3, 5),
    overlapThreshold: oneIn(undefined, undefined, undefined, 0, 0.75, 1),
    memoryBytes: oneIn(2 ** 16, 2 ** 16, 2 ** 21),
    writeBackRows: oneIn(0, 20, 100_000),
    lazy: oneIn(true, true, false),
    cleanStart: oneIn(true, false),
    rebuilds: oneIn(true, false, false),
  });
  const layout = fc
    .tuple(shape, weighted<PlanOptions>([4, fc.constant(usual)], [1, other]))
    .map(([a, b]): Layout => ({ ...a, ...b }));
  // A life without a last checkpoint ends in a crash, which loses its later writes.
  const life = fc
    .tuple(
      fc.array(work, { maxLength: 30, size: 'max' }),
      oneIn(true, true, true, false),
      meanwhile,
      layout,
      fc.boolean(),
    )
    .map(([steps, saved, meanwhile, layout, verify]): Step[] => [
      ...steps,
      ...(saved ? [{ do: 'checkpoint' as const, meanwhile }] : []),
      { do: 'restart', layout, verify },
    ]);
  return fc
    .tuple(
      layout,
      fc.array(life, { minLength: 2, maxLength: 3 }),
      oneIn(undefined, undefined, undefined, 1, 3),
    )
    .map(([layout, lives, logPartitions]) => ({
      logPartitions,
      layout: { ...layout, shards: layout.shards ?? 4 },
      steps: lives.flat(),
    }));
}
