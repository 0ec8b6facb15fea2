import { setImmediate } from 'node:timers/promises';
import type { KeyGroupRange } from '../../format/key-groups.js';
import type { Engine } from '../engine.js';
import type { Shard, Layout } from '../layout.js';
import { type LocalEngine, localEngineOf } from '../local-engine.js';
import type { ShardFacts } from './policy.js';

/** Looking at a shard lists its files, so 256 at once would hold the event loop. */
const SHARDS_PER_TURN = 16;
/** A shard that took less than this in a period has no use for the disk that is reserved for its log. */
const QUIET_BYTES = 64 * 1024;

/** Less than this in a period is no flood, however small the memtables are. */
const MIN_FLOOD_BYTES = 256 * 1024;
/** Compressing a shard means uploading it again, so it waits until a flood has been over for this many periods. */
const CALM_PERIODS = 12;
/** A scan takes its CPU from the job, so a shard that is being written is measured once in this many periods. */
const BUSY_PERIODS = 12;

interface Entry {
  readonly cell: number;
  storedBytes: number;
  garbageBytes: number;
  recentBytes: number;
  /** The engine's count of bytes written, when this period began. */
  written: number;
  /** The last period in which it was flooded, or in which the engine was first seen. */
  floodedIn: number;
  measuredIn: number;
  /** The periods without a flood since it was last measured. */
  periodsWaited: number;
  outdated: boolean;
  rebuilt: boolean;
}

/** Keeps the facts that the policy decides on. They belong to an engine, so a new one starts afresh. */
export class Ledger {
  readonly #shards: Layout;
  readonly #grid: readonly KeyGroupRange[];
  readonly #entries = new WeakMap<Engine, Entry>();
  #period = 0;
  /** Whether the compactions of any flooded shard lagged as the period began. All shards share their threads. */
  #isBehind = false;

  constructor(shards: Layout, grid: readonly KeyGroupRange[]) {
    this.#shards = shards;
    this.#grid = grid;
  }

  get garbageBytes(): number {
    return this.#shards.all.reduce(
      (sum, { engine }) => sum + (this.#entries.get(engine)?.garbageBytes ?? 0),
      0,
    );
  }

  /** With `atOnce`, recent writes are no reason to put a rebuild off. */
  async beginPeriod(atOnce: boolean): Promise<void> {
    this.#period++;
    this.#isBehind = false;
    for (const [index, shard] of this.#shards.all.entries()) {
      if (index % SHARDS_PER_TURN === SHARDS_PER_TURN - 1) await setImmediate();
      const [entry, engine] = [this.#entryOf(shard), localEngineOf(shard)];
      const recentBytes = engine.bytesWritten - entry.written;
      if ((recentBytes > 0 || entry.recentBytes > 0) && (atOnce || recentBytes < QUIET_BYTES)) engine.trim();
      if (recentBytes > 0) Object.assign(entry, { outdated: true, storedBytes: engine.storedBytes() });
      entry.recentBytes = atOnce ? 0 : recentBytes;
      entry.written = engine.bytesWritten;
      if (atOnce) entry.floodedIn = -Infinity;
      if (isFlooded(entry, engine)) {
        entry.floodedIn = this.#period;
        this.#isBehind ||= engine.isBehind;
      } else entry.periodsWaited++;
    }
  }

  /** Writes made since the period began may be missing from the measurement, and outdate it in the next. */
  measured(shard: Shard, storedBytes: number, liveBytes: number): void {
    const garbageBytes = Math.max(0, storedBytes - liveBytes);
    Object.assign(this.#entryOf(shard), {
      storedBytes,
      garbageBytes,
      measuredIn: this.#period,
      periodsWaited: 0,
      outdated: false,
    });
  }

  /** The shard has a new engine on the same files, so what was known of the one before still holds. */
  reopened(shard: Shard, before: Engine): void {
    this.#entries.set(shard.engine, { ...this.#entries.get(before)!, written: 0, rebuilt: false });
  }

  /** Compression can wait. One that fails in every round, as for lack of room, would keep measuring from its turn. */
  postponeCompression(): void {
    for (const shard of this.#shards.all) this.#entryOf(shard).floodedIn = this.#period;
  }

  /** Returns the bytes that the shard now stores. */
  rebuilt(shard: Shard): number {
    const entry = Object.assign(this.#entryOf(shard), {
      measuredIn: this.#period,
      outdated: false,
      rebuilt: true,
    });
    return entry.storedBytes;
  }

  /** Whether the shard is sure to hold nothing but live rows. A measurement is not that exact. */
  isClean(shard: Shard): boolean {
    const { rebuilt, storedBytes } = this.#entryOf(shard);
    return (rebuilt || storedBytes === 0) && localEngineOf(shard).bytesWritten === 0;
  }

  facts(): ShardFacts[] {
    return this.#shards.all.map((shard) => {
      const [entry, engine] = [this.#entryOf(shard), localEngineOf(shard)];
      const { cell, storedBytes, garbageBytes, recentBytes } = entry;
      return {
        cell,
        hasStrays: shard.strays.length > 0,
        storedBytes,
        garbageBytes,
        recentBytes,
        outdatedSince: entry.outdated ? entry.measuredIn : undefined,
        isBusy:
          isFlooded(entry, engine) || (recentBytes >= QUIET_BYTES && entry.periodsWaited < BUSY_PERIODS),
        compression: this.#compressionOf(entry, engine),
      };
    });
  }

  #compressionOf(entry: Entry, engine: LocalEngine): ShardFacts['compression'] {
    if (this.#isBehind && isFlooded(entry, engine) && !engine.budget.uncompressed) return 'too slow';
    if (!engine.isUncompressed) return 'on';
    return this.#period - entry.floodedIn < CALM_PERIODS ? 'off' : 'owed';
  }

  #entryOf(shard: Shard): Entry {
    const entry = this.#entries.get(shard.engine) ?? {
      cell: this.#grid.findIndex((cell) => shard.range.start < cell.end),
      storedBytes: localEngineOf(shard).storedBytes(),
      garbageBytes: 0,
      recentBytes: 0,
      written: 0,
      floodedIn: this.#period,
      measuredIn: 0,
      periodsWaited: 0,
      outdated: true,
      rebuilt: false,
    };
    this.#entries.set(shard.engine, entry);
    return entry;
  }
}

function isFlooded({ recentBytes }: Entry, { budget }: LocalEngine): boolean {
  return recentBytes >= Math.max(MIN_FLOOD_BYTES, budget.memtableBytes / 2);
}
