import { cpSync, existsSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { afterAll, expect } from 'vitest';
import {
  type Backend,
  type BackendOptions,
  type Checkpoint,
  type Job,
  keyGroupOf,
  rangeOf,
  readCheckpoint,
} from 'keygroups';
import { patiently, Rig, rows } from '../../support/rig.js';
import { scratchDir } from '../../support/scratch-dir.js';

const templates = scratchDir();
afterAll(() => rmSync(templates, { recursive: true }));

export const KEYS = 1200;
export const keyOf = (index: number): string => `key ${index}`;
/** What `v` holds at first: 1,000 characters a key. */
export const VALUES = rows(KEYS);

/** Little stays in the row cache, and a few hundred kilobytes make a table or fill an overlay. */
export const TIGHT = { memoryBytes: 2 ** 16 };

/** A lazy backend whose whole files are held back until `arrive` is called. */
export interface Held {
  readonly backend: Backend;
  readonly arrive: () => Promise<void>;
}

/** Jobs and backends on a store that another thread can open. */
export class LazyRig extends Rig {
  override job(options = {}): Promise<Job> {
    return super.job({ store: this.raw, ...options });
  }

  override backend(options: Partial<BackendOptions> = {}): Promise<Backend> {
    return super.backend({ store: this.raw, shards: 2, memoryBytes: 2 ** 24, ...options });
  }

  async held({ lazyTuning, ...options }: Partial<BackendOptions> = {}): Promise<Held> {
    let release!: () => void;
    const released = new Promise<void>((resolve) => (release = resolve));
    const backend = await this.backend({
      lazy: true,
      lazyTuning: { ...lazyTuning, beforeArrival: () => released },
      ...options,
    });
    expect(backend.restored.lazy).toBe(true);
    return { backend, arrive: () => (release(), backend.ready()) };
  }

  /** A directory store with one checkpoint, which has every kind of state, in tables and in logs. */
  static async filled(parallelism = 1): Promise<LazyRig & { checkpoint: Checkpoint }> {
    const rig = new LazyRig('directory');
    const template = join(templates, String(parallelism));
    if (!existsSync(template)) await rig.#fill(template, parallelism);
    cpSync(template, rig.raw.location, { recursive: true });
    return Object.assign(rig, { checkpoint: (await readCheckpoint(rig.raw))! });
  }

  async #fill(store: string, parallelism: number): Promise<void> {
    const job = await this.job({ store });
    const backends = await Promise.all(
      Array.from({ length: parallelism }, (_, index) =>
        this.backend({ store, ...TIGHT, range: rangeOf(index, parallelism) }),
      ),
    );
    for (const backend of backends) {
      for (const [index, key] of ownedBy(backend)) {
        backend.value('v').set(key, VALUES[key]);
        if (index % 10 !== 0) continue;
        for (let field = 0; field < (index === 0 ? 700 : 3); field++) backend.map('m').set(key, field, index);
        backend.list('l').pushAll(key, [index, 'second']);
        backend.timers('t').set(key, (index * 7919) % 1000);
      }
      await expect.poll(() => backend.stats().tableBytes, patiently).toBeGreaterThan(0);
    }
    await job.checkpoint(backends);
    await Promise.all([job, ...backends].map((owner) => owner.close()));
  }
}

export function ownedBy({ range }: Backend): [number, string][] {
  const all = Array.from({ length: KEYS }, (_, index): [number, string] => [index, keyOf(index)]);
  return all.filter(([, key]) => keyGroupOf(key) >= range.start && keyGroupOf(key) < range.end);
}

/** All that a backend holds, read by scans. Text is far quicker to compare than objects. */
export function dump(backend: Backend): string {
  const [maps, lists] = [backend.map('m'), backend.list('l')];
  return JSON.stringify({
    values: [...backend.value('v').entries()],
    maps: [...maps.keys()].map((key) => [
      key,
      [...maps.entries(key)],
      [...maps.entries(key, { reverse: true })],
    ]),
    lists: [...lists.keys()].map((key) => [key, [...lists.values(key)]]),
    timers: [...backend.timers('t').entries()],
    next: backend.timers('t').peek(),
  });
}

/** Every kind of write, over rows that were restored and rows that are new. */
export function change(backend: Backend, round: number): unknown[] {
  const seen: unknown[] = [];
  for (const [index, key] of ownedBy(backend)) {
    if (index % 7 === round) backend.value('v').set(key, `round ${round}`);
    if (index % 11 === round) backend.value('v').delete(key);
    if (index % 13 === round) seen.push(backend.value('v').get(key));
    if (index % 20 === 10 * (round % 2)) backend.map('m').clear(key, { start: round });
    if (index % 30 === 0) backend.map('m').set(key, 5 + round, round);
    if (index % 40 === 10) backend.list('l').clear(key);
    if (index % 50 === 10) backend.list('l').push(key, round);
    if (index % 90 === round) backend.timers('t').set(key, 300 * round + index);
  }
  return [...seen, ...backend.timers('t').due(200 * (round + 1))];
}
