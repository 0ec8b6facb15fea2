import { publish } from '../../base/diagnostics.js';
import { hull } from '../../format/key-groups.js';
import type { Shard, Layout } from '../layout.js';
import { LocalEngine, localEngineOf } from '../local-engine.js';
import { replaceEngine } from '../replace-engine.js';
import type { Meter } from '../report.js';
import type { ShardWorkers } from '../workers.js';
import type { Ledger } from './ledger.js';
import { liveBytesOf } from './measure.js';
import type { Chore, RebuildReason } from './policy.js';
import { rebuild } from './rebuild.js';
import { inWorkerSlot } from './worker-slots.js';

export interface ChoreOptions {
  readonly dir: string;
  /** Of the restore, which counts the clipping that it left for later. */
  readonly meter: Meter;
  /** Lets go of the cached files that only a replaced engine needed. */
  pruneCache(): Promise<void>;
}

/** Carries out what the policy has chosen, and records the outcome. */
export class Chores {
  readonly counts = { rebuilding: false, rebuilds: 0, bytesReclaimed: 0 };
  /** How much the latest measurement read. */
  lastScanBytes = 0;
  readonly #shards: Layout;
  readonly #ledger: Ledger;
  readonly #options: ChoreOptions;

  constructor(shards: Layout, ledger: Ledger, options: ChoreOptions) {
    this.#shards = shards;
    this.#ledger = ledger;
    this.#options = options;
  }

  run(chore: Chore, signal: AbortSignal): Promise<void> {
    const shardAt = (index: number): Shard => this.#shards.all[index]!;
    if (chore.kind === 'relieve') return this.#relieve(shardAt(chore.shard), signal);
    return inWorkerSlot(signal, (workers) => {
      if (chore.kind === 'rebuild')
        return this.#rebuild(chore.shards.map(shardAt), chore.reason, workers, signal);
      if (chore.kind === 'clip') return this.#clip(shardAt(chore.shard), workers, signal);
      return this.#measure(shardAt(chore.shard), workers, signal);
    });
  }

  /** Reopens the shard on its own files, with compactions that do not compress. */
  async #relieve(shard: Shard, signal: AbortSignal): Promise<void> {
    const before = localEngineOf(shard);
    const budget = { ...before.budget, uncompressed: true };
    try {
      await replaceEngine(this.#shards, [shard], signal, (keep) =>
        LocalEngine.open(this.#shards.site, keep(shard.cut()), budget),
      );
      this.#ledger.reopened(shard, before);
    } finally {
      await this.#options.pruneCache();
    }
  }

  async #clip(shard: Shard, workers: ShardWorkers, signal: AbortSignal): Promise<void> {
    const { meter } = this.#options;
    for (const range of shard.strays) {
      const keys = await meter.time('clip', () => workers.clip(shard, range, signal));
      meter.keysClipped += keys;
    }
    shard.strays = [];
  }

  async #measure(shard: Shard, workers: ShardWorkers, signal: AbortSignal): Promise<void> {
    const storedBytes = localEngineOf(shard).storedBytes();
    const { liveBytes, scannedBytes } = await liveBytesOf(shard, storedBytes, workers, signal);
    this.#ledger.measured(shard, storedBytes, liveBytes);
    this.lastScanBytes = scannedBytes;
  }

  async #rebuild(
    pieces: readonly Shard[],
    reason: RebuildReason,
    workers: ShardWorkers,
    signal: AbortSignal,
  ): Promise<void> {
    const start = performance.now();
    const bytesBefore = pieces.reduce((sum, piece) => sum + localEngineOf(piece).storedBytes(), 0);
    const range = hull(pieces.map((piece) => piece.range));
    this.counts.rebuilding = true;
    try {
      await rebuild(this.#shards, pieces, workers, signal);
      await this.#shards.retired();
    } catch (error) {
      if (reason === 'compression') this.#ledger.postponeCompression();
      throw error;
    } finally {
      this.counts.rebuilding = false;
      await this.#options.pruneCache();
    }
    const bytesReclaimed = Math.max(0, bytesBefore - this.#ledger.rebuilt(this.#shards.of(range.start)));
    this.counts.rebuilds++;
    this.counts.bytesReclaimed += bytesReclaimed;
    const durationMs = performance.now() - start;
    publish('keygroups:rebuild', { dir: this.#options.dir, range, reason, bytesReclaimed, durationMs });
  }
}
