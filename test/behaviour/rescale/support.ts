import { expect } from 'vitest';
import {
  type Backend,
  type BackendOptions,
  type CheckpointOptions,
  type Job,
  type Key,
  keyGroupOf,
  rangeOf,
  type Ranges,
} from 'keygroups';
import { Rig } from '../../support/rig.js';

export const KEYS = Array.from({ length: 400 }, (_, index) => `key ${index}`);

export const owns = (backend: Backend, key: Key) =>
  backend.ranges.some(({ start, end }) => start <= keyGroupOf(key) && keyGroupOf(key) < end);

export const keyIn = (start: number, end = start + 1) =>
  Array.from({ length: 5000 }, (_, index) => `key ${index}`).find(
    (key) => start <= keyGroupOf(key) && keyGroupOf(key) < end,
  )!;

/** The ranges of `count` backends, of which the first `parallelism` share the key groups evenly. */
export const even = (parallelism: number, count = 3): Ranges[] =>
  Array.from({ length: count }, (_, subtask) => (subtask < parallelism ? rangeOf(subtask, parallelism) : []));

/** A job of several backends, and a model of what they should hold in every kind of state. */
export class Fleet extends Rig {
  running!: Job;
  backends: Backend[] = [];
  options: Partial<BackendOptions> = {};
  readonly #model = new Map<string, number[]>();

  static async of(
    ranges: Ranges[],
    options: (rig: Rig) => Partial<BackendOptions> = () => ({}),
  ): Promise<Fleet> {
    const fleet = new Fleet('directory');
    fleet.running = await fleet.job();
    fleet.options = { shards: 4, memoryBytes: 2 ** 22, ...options(fleet) };
    await fleet.open(ranges);
    return fleet;
  }

  async open(ranges: Ranges[], more: Partial<BackendOptions> = {}): Promise<void> {
    await Promise.all(this.backends.map((backend) => backend.close()));
    this.backends = await Promise.all(
      ranges.map((range) => this.backend({ ...this.options, ...more, range })),
    );
  }

  ownerOf(key: Key): Backend | undefined {
    return this.backends.find((backend) => owns(backend, key));
  }

  /** Changes every key that has an owner. */
  change(round: number): void {
    for (const key of KEYS) {
      const backend = this.ownerOf(key);
      if (!backend) continue;
      backend.value<number>('count').update(key, (count = 0) => count + 1);
      backend.map('map').set(key, round, 'x');
      backend.list('list').push(key, round);
      const rounds = this.#model.get(key) ?? [];
      if (rounds.length > 0) backend.timers('timers').delete(key, rounds.at(-1)!);
      backend.timers('timers').set(key, round);
      this.#model.set(key, [...rounds, round]);
    }
  }

  rescale(next: Ranges[], options?: CheckpointOptions) {
    const from = this.running.checkpoint(this.backends, options);
    return Promise.all(this.backends.map((backend, at) => backend.rescale({ range: next[at]!, from })));
  }

  /** It compares text, which is quicker. */
  expectRight(): void {
    const timers = new Map(
      this.backends.flatMap((backend) =>
        [...backend.timers('timers').entries()].map(({ key, time }) => [key, time]),
      ),
    );
    const scanned = this.backends.flatMap((backend) => [...backend.value('count').entries()]);
    const actual = KEYS.map((key) => {
      const backend = this.ownerOf(key)!;
      const fields = [...backend.map('map').entries(key)].map(([field]) => field);
      return [
        backend.value('count').get(key),
        fields,
        [...backend.list('list').values(key)],
        timers.get(key),
      ];
    });
    const expected = KEYS.map((key) => this.#model.get(key)!).map((rounds) => [
      rounds.length,
      rounds,
      rounds,
      rounds.at(-1),
    ]);
    const earliest = this.backends.map((backend) => backend.timers('timers').peek()?.time ?? null);
    const shouldBeEarliest = this.backends.map((backend) =>
      Math.min(...KEYS.filter((key) => owns(backend, key)).map((key) => timers.get(key)!)),
    );
    expect(JSON.stringify([scanned.length, earliest, actual])).toBe(
      JSON.stringify([KEYS.length, shouldBeEarliest, expected]),
    );
  }
}
