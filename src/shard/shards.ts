import { InFlight } from '../base/task-group.js';
import { readKeyGroup } from '../key-groups/key-encoding.js';
import { hull, type KeyGroupRange } from '../key-groups/range.js';
import type { Engine, EngineStats } from './engine.js';
import type { Site } from './local-engine.js';
import type { Shard } from './shard.js';

const RETIRE_POLL_MS = 1000;

/** A backend's shards. Two may become one, so look a shard up again after the event loop has turned. */
export class Shards {
  readonly site: Site;
  readonly range: KeyGroupRange;
  #all: readonly Shard[];
  /** By key group, from the start of the range. */
  readonly #owners: Shard[] = [];
  /** Engines that were replaced, but still serve open iterators. */
  readonly #retired = new Set<Engine>();
  readonly #closing = new InFlight();
  #retireTimer: NodeJS.Timeout | undefined;
  #damaged = false;

  constructor(site: Site, shards: readonly Shard[]) {
    this.site = site;
    this.range = Object.freeze(hull(shards.map((shard) => shard.range)));
    this.#all = shards;
    for (const shard of shards) this.#enter(shard);
  }

  /** In key-group order. */
  get all(): readonly Shard[] {
    return this.#all;
  }

  /** Whether any engine has found damage in a local file. */
  get damaged(): boolean {
    return this.#damaged || this.#engines().some((engine) => engine.damaged);
  }

  get needsDrain(): boolean {
    return this.#all.some((shard) => shard.needsDrain);
  }

  of(keyGroup: number): Shard {
    return this.#owners[keyGroup - this.range.start]!;
  }

  /** Writes rows of any owned key groups, in order. A row without a value is a delete. */
  write(rows: Iterable<{ readonly key: Uint8Array; readonly value?: Uint8Array | null | undefined }>): void {
    const written = new Set<Shard>();
    for (const { key, value } of rows) {
      const shard = this.of(readKeyGroup(key));
      shard.add(key, value ?? undefined);
      written.add(shard);
    }
    for (const shard of written) shard.write();
  }

  stats(): EngineStats & { shards: number } {
    const sum = {
      shards: this.#all.length,
      tableBytes: 0,
      memtableBytes: 0,
      indexBytes: 0,
      openIterators: 0,
    };
    for (const engine of this.#engines()) {
      for (const [name, count] of Object.entries(engine.stats())) sum[name as keyof EngineStats] += count;
    }
    return sum;
  }

  /** The last step of `replaceEngine`. The first of these neighbours takes over the key groups of all. */
  swap(shards: readonly Shard[], successor: Engine): void {
    const [first, ...others] = shards;
    for (const shard of shards) this.#retired.add(shard.engine);
    first!.engine = successor;
    this.#all = this.#all.filter((shard) => !others.includes(shard));
    this.#enter(first!);
    this.#closeRetired();
  }

  /** Resolves when the replaced engines that no iterator uses have given their files back. */
  retired(): Promise<void> {
    this.#closeRetired();
    return this.#closing.settled();
  }

  async close(): Promise<void> {
    clearTimeout(this.#retireTimer);
    await Promise.all([this.#closing.settled(), ...this.#engines().map((engine) => engine.close())]);
  }

  #engines(): Engine[] {
    return [...this.#all.map((shard) => shard.engine), ...this.#retired];
  }

  #enter(shard: Shard): void {
    const { start, end } = shard.range;
    for (let group = start; group < end; group++) this.#owners[group - this.range.start] = shard;
  }

  #closeRetired(): void {
    clearTimeout(this.#retireTimer);
    for (const engine of this.#retired) {
      if (engine.stats().openIterators > 0) continue;
      this.#retired.delete(engine);
      this.#damaged ||= engine.damaged;
      void this.#closing.track(engine.close());
    }
    if (this.#retired.size > 0)
      this.#retireTimer = setTimeout(() => this.#closeRetired(), RETIRE_POLL_MS).unref();
  }
}
