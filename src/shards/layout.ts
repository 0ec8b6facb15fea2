// What a backend owns, and which shard, if any, holds each key group. `install` is the only thing that changes the
// shards. While a rescale is under way they hold more than is owned: the groups that may have to be taken back, and
// those that are not yet ready.
import { backendClosed } from '../base/errors.js';
import { InFlight } from '../base/task-group.js';
import { type Cut, filesIn } from '../files/cut.js';
import type { LocalDirectory } from '../files/local-directory.js';
import { readKeyGroup } from '../format/key-encoding.js';
import { intersectAll, isSame, type KeyGroupRange, subtract, widthOf } from '../format/key-groups.js';
import { BackgroundReads } from '../rocksdb/background-reads.js';
import { type DatabaseBudget, shardBudget } from '../rocksdb/tuning.js';
import type { Bounds, Engine, EngineStats, Found, Reads, RowIterator, Rows } from './engine.js';
import type { Journal } from './journal.js';
import { type PackedRows, unpackRows } from './write-behind.js';

/**
 * A contiguous part of a backend's key groups, and the engine that holds its rows. `Engine` describes the methods.
 * A move replaces shards, so look one up again after the event loop has turned.
 */
export class Shard {
  readonly range: KeyGroupRange;
  /** For src/shards alone. */
  readonly engine: Engine;
  /** While a successor is being built, this notes the writes that it will need. */
  journal: Journal | undefined;
  /** Key groups of others that its files hold, and that are yet to be clipped. */
  strays: readonly KeyGroupRange[];
  /** Aborted when it leaves the layout, which ends the background work on it. */
  readonly removed = new AbortController();

  constructor(range: KeyGroupRange, engine: Engine, strays: readonly KeyGroupRange[]) {
    this.range = range;
    this.engine = engine;
    this.strays = strays;
  }

  get(key: Uint8Array): Buffer | undefined {
    return this.engine.get(key);
  }

  query(bounds: Bounds, limit: number, values?: boolean): Rows {
    return this.engine.query(bounds, limit, values);
  }

  iterator(bounds: Bounds, values?: boolean): RowIterator {
    return this.engine.iterator(bounds, values);
  }

  add(key: Uint8Array, value: Uint8Array | undefined): void {
    this.engine.add(key, value);
    this.journal?.add(key, value);
  }

  write(): void {
    this.engine.write();
  }

  /** Writes the rows as one batch. With any `slots`, another thread may do so after this returns. */
  writePacked(rows: PackedRows, slots: number): void {
    if (this.journal) unpackRows(rows, this.journal);
    if (slots > 0 && this.engine.writeBehind(rows, slots)) return;
    unpackRows(rows, this.engine);
    this.engine.write();
  }

  settle(): void {
    this.engine.settle();
  }

  deleteRange(bounds: Bounds): void {
    this.engine.deleteRange(bounds);
    this.journal?.deleteRange(bounds);
  }

  cut(): Cut {
    return { ...this.engine.cut(), range: this.range };
  }
}

export interface LayoutOptions {
  readonly dir: string;
  readonly local: LocalDirectory;
  readonly keyGroups: number;
  readonly memoryBytes: number;
}

const RETIRE_POLL_MS = 1000;

export class Layout {
  readonly dir: string;
  readonly local: LocalDirectory;
  /** How many key groups share the memory: those that are owned, or will be when the present move is over. */
  plannedGroups = 0;
  /** Moves that have databases open beside those of the shards. */
  readonly moves = new InFlight();
  /** Reads of remote shards that held the event loop. */
  readonly blocked = { blockingReads: 0, blockingReadMs: 0 };
  readonly #memoryBytes: number;
  #ranges: readonly KeyGroupRange[] = [];
  #all: readonly Shard[] = [];
  /** Both by key group. */
  readonly #isOwned: Uint8Array;
  readonly #holders: (Shard | undefined)[];
  /** Engines that no shard uses, but that still serve open iterators. */
  readonly #retired = new Set<Engine>();
  readonly #closing = new InFlight();
  #retireTimer: NodeJS.Timeout | undefined;
  #damaged = false;
  #isClosed = false;

  /** It is empty until a move installs shards. */
  constructor({ dir, local, keyGroups, memoryBytes }: LayoutOptions) {
    this.dir = dir;
    this.local = local;
    this.#memoryBytes = memoryBytes;
    this.#isOwned = new Uint8Array(keyGroups);
    this.#holders = Array.from({ length: keyGroups });
    local.cache.pin(() => filesIn(this.#all.map(({ engine }) => engine.lastCut)).keys());
  }

  /** What is owned, sorted and joined. */
  get ranges(): readonly KeyGroupRange[] {
    return this.#ranges;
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
    return this.#all.some(({ engine }) => engine.needsDrain);
  }

  assertOpen(): void {
    if (this.#isClosed) throw backendClosed(this.dir);
  }

  owns(keyGroup: number): boolean {
    return this.#isOwned[keyGroup] === 1;
  }

  /** Undefined if no shard holds the group, which is never so for one that is owned. */
  of(keyGroup: number): Shard {
    return this.#holders[keyGroup]!;
  }

  /** Whether this key group, or else every one, can be read without waiting for the store. */
  isLocal(keyGroup?: number): boolean {
    return (keyGroup === undefined ? this.#all : [this.of(keyGroup)]).every(({ engine }) => engine.isLocal);
  }

  /** The memory that is due to a shard of this range, in a backend of so many key groups. */
  budgetOf(range: KeyGroupRange, groups: number = this.plannedGroups): DatabaseBudget {
    const shareBytes = (this.#memoryBytes * widthOf(range)) / groups;
    return shardBudget(shareBytes, range, this.#holders.length);
  }

  /** Shards must hold all of these. */
  own(ranges: readonly KeyGroupRange[]): void {
    this.#ranges = Object.freeze(ranges);
    this.#isOwned.fill(0);
    for (const { start, end } of ranges) this.#isOwned.fill(1, start, end);
  }

  /** Narrows or drops the shards that hold other key groups than these, which become strays. */
  keepOnly(ranges: readonly KeyGroupRange[]): void {
    const changed = this.#all.filter(({ range }) => !isSame(intersectAll([range], ranges), [range]));
    // A shard that loses its middle becomes two on one engine, until maintenance gives each its own.
    const narrowed = changed.flatMap(({ range, engine, strays }) =>
      intersectAll([range], ranges).map(
        (kept) => new Shard(kept, engine, [...strays, ...subtract([range], ranges)]),
      ),
    );
    this.install(changed, narrowed);
  }

  /** Takes one turn of the event loop. Open iterators finish on the engines that they began on. */
  install(removed: readonly Shard[], added: readonly Shard[]): void {
    for (const { range } of removed) this.#holders.fill(undefined, range.start, range.end);
    for (const shard of added) this.#holders.fill(shard, shard.range.start, shard.range.end);
    const kept = this.#all.filter((shard) => !removed.includes(shard));
    this.#all = [...kept, ...added].sort((a, b) => a.range.start - b.range.start);
    for (const shard of removed) {
      shard.removed.abort(backendClosed(this.dir));
      if (!this.#all.some(({ engine }) => engine === shard.engine)) this.#retired.add(shard.engine);
    }
    this.#closeRetired();
  }

  /** Writes rows of any key groups that have a shard, in order. A row without a value is a delete. */
  write(rows: Iterable<{ readonly key: Uint8Array; readonly value?: Uint8Array | null | undefined }>): void {
    const written = new Set<Shard>();
    for (const { key, value } of rows) {
      const shard = this.of(readKeyGroup(key));
      shard.add(key, value ?? undefined);
      written.add(shard);
    }
    for (const shard of written) shard.write();
  }

  /** Reads off the event loop, and calls `use` as results arrive. Values past about `maxBytes` are nulls. */
  async readMany(
    keysOf: ReadonlyMap<Shard, readonly Buffer[]>,
    maxBytes: number,
    use: (keys: readonly Buffer[], found: readonly Found[]) => void,
  ): Promise<void> {
    const reads = new BackgroundReads();
    const loads = Array.from(keysOf, ([{ engine }, keys]) => engine.readAhead(keys, reads));
    await Promise.all([reads.run(maxBytes, use), ...loads]);
  }

  /** Fetches what these reads need of remote shards, off the event loop. Each run is within one shard. */
  async load(reads: Reads): Promise<void> {
    await Promise.all(this.#byRemoteEngine(reads).map(([engine, share]) => engine.load(share)));
  }

  loadBlocking(reads: Reads): void {
    for (const [engine, share] of this.#byRemoteEngine(reads)) engine.loadBlocking(share);
  }

  /** Resolves when every shard has all its files. */
  async arrived(): Promise<void> {
    while (!this.isLocal()) await Promise.all(this.#all.map(({ engine }) => engine.arrived()));
  }

  /** Throws if the files that `needsDrain` waits for have failed to download since then. */
  assertDraining(since: number): void {
    for (const { engine } of this.#all) if (engine.needsDrain) engine.assertDraining(since);
  }

  stats(): EngineStats & Layout['blocked'] & { shards: number; shardsRemote: number } {
    const sum = { tableBytes: 0, memtableBytes: 0, indexBytes: 0, openIterators: 0, bytesRemote: 0 };
    const stats = this.#engines().map((engine) => engine.stats());
    for (const name of Object.keys(sum) as (keyof EngineStats)[])
      sum[name] = Math.round(stats.reduce((total, counts) => total + counts[name], 0));
    const shardsRemote = this.#all.filter(({ engine }) => !engine.isLocal).length;
    return { shards: this.#all.length, shardsRemote, ...sum, ...this.blocked };
  }

  /** Resolves when the engines that no shard and no iterator uses have given their files back. */
  retired(): Promise<void> {
    this.#closeRetired();
    return this.#closing.settled();
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    this.keepOnly([]);
    await Promise.all([this.#closing.settled(), this.moves.settled()]);
  }

  #byRemoteEngine({ keys, runs }: Reads): [Engine, Reads][] {
    const shares = new Map<Engine, { keys: Uint8Array[]; runs: Reads['runs'][number][] }>();
    const shareOf = (key: Uint8Array) => {
      const engine = this.#holders[readKeyGroup(key)]?.engine; // A rescale may have taken the key since it was checked.
      if (engine?.isLocal === false && !shares.has(engine)) shares.set(engine, { keys: [], runs: [] });
      return engine && shares.get(engine);
    };
    for (const key of keys) shareOf(key)?.keys.push(key);
    for (const run of runs) shareOf(run.gte)?.runs.push(run);
    return [...shares];
  }

  #engines(): Engine[] {
    return [...new Set(this.#all.map(({ engine }) => engine)), ...this.#retired];
  }

  #closeRetired(): void {
    clearTimeout(this.#retireTimer);
    for (const engine of this.#retired) {
      if (!this.#isClosed && engine.stats().openIterators > 0) continue;
      this.#retired.delete(engine);
      void this.#closing.track(engine.close());
      if (!engine.damaged) continue; // Closing has waited for its last writes, which may find damage too.
      this.#damaged = true;
      this.local.cache.distrust();
    }
    if (this.#retired.size > 0)
      this.#retireTimer = setTimeout(() => this.#closeRetired(), RETIRE_POLL_MS).unref();
  }
}
