import type { KeyGroupRange } from '../key-groups/range.js';
import type { Engine } from '../shard/engine.js';
import { localEngineOf } from '../shard/local-engine.js';
import type { Shard } from '../shard/shard.js';
import type { Shards } from '../shard/shards.js';
import type { ShardFacts } from './policy.js';

interface Entry {
  garbageBytes: number;
  recentBytes: number;
  /** The engine's count of bytes written, when this period began. */
  written: number;
  measuredIn: number;
  outdated: boolean;
}

/** Keeps the facts that the policy decides on. They belong to an engine, so a new one starts afresh. */
export class Ledger {
  readonly #shards: Shards;
  readonly #grid: readonly KeyGroupRange[];
  readonly #entries = new WeakMap<Engine, Entry>();
  #period = 0;

  constructor(shards: Shards, grid: readonly KeyGroupRange[]) {
    this.#shards = shards;
    this.#grid = grid;
  }

  get garbageBytes(): number {
    return this.#shards.all.reduce(
      (sum, { engine }) => sum + (this.#entries.get(engine)?.garbageBytes ?? 0),
      0,
    );
  }

  /** With `quiet`, recent writes are no reason to put a rebuild off. */
  beginPeriod(quiet: boolean): void {
    this.#period++;
    for (const shard of this.#shards.all) {
      const entry = this.#entryOf(shard);
      const written = localEngineOf(shard).bytesWritten;
      entry.outdated ||= written > entry.written;
      entry.recentBytes = quiet ? 0 : written - entry.written;
      entry.written = written;
    }
  }

  /** Writes made since the period began may be missing from the measurement, and outdate it in the next. */
  measured(shard: Shard, garbageBytes: number): void {
    Object.assign(this.#entryOf(shard), { garbageBytes, measuredIn: this.#period, outdated: false });
  }

  /** Whether the shard is known to hold nothing but live rows. */
  isClean(shard: Shard): boolean {
    const { outdated, garbageBytes, written } = this.#entryOf(shard);
    return !outdated && garbageBytes === 0 && written === localEngineOf(shard).bytesWritten;
  }

  facts(): ShardFacts[] {
    return this.#shards.all.map((shard) => {
      const { garbageBytes, recentBytes, measuredIn, outdated } = this.#entryOf(shard);
      return {
        cell: this.#grid.findIndex((cell) => shard.range.start < cell.end),
        hasStrays: shard.strays.length > 0,
        storedBytes: localEngineOf(shard).storedBytes(),
        garbageBytes,
        recentBytes,
        outdatedSince: outdated ? measuredIn : undefined,
      };
    });
  }

  #entryOf({ engine }: Shard): Entry {
    if (!this.#entries.has(engine))
      this.#entries.set(engine, {
        garbageBytes: 0,
        recentBytes: 0,
        written: 0,
        measuredIn: 0,
        outdated: true,
      });
    return this.#entries.get(engine)!;
  }
}
