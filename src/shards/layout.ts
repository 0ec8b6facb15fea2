import { InFlight } from '../base/task-group.js';
import type { Cut } from '../files/cut.js';
import { readKeyGroup } from '../format/key-encoding.js';
import { hull, type KeyGroupRange } from '../format/key-groups.js';
import type { Bounds, Engine, EngineStats, Reads, Remote, RowIterator, Rows } from './engine.js';
import type { Journal } from './journal.js';
import type { Site } from './local-engine.js';
import { type PackedRows, unpackRows } from './packed-rows.js';

/**
 * Answers for a contiguous part of a backend's key groups. State, snapshots, restores and replay read, write
 * and cut through it, so its engine can be replaced between two calls. `Engine` describes the methods.
 */
export class Shard {
  /** For src/shard alone. */
  engine: Engine;
  /** For src/shard alone. While a successor is being built, this notes the writes that it will need. */
  journal: Journal | undefined;
  /** Key groups of others that its files hold, and that are yet to be clipped. */
  strays: readonly KeyGroupRange[] = [];

  constructor(engine: Engine) {
    this.engine = engine;
  }

  get range(): KeyGroupRange {
    return this.engine.lastCut.range;
  }

  get lastCut(): Cut {
    return this.engine.lastCut;
  }

  get needsDrain(): boolean {
    return this.engine.needsDrain;
  }

  /** Undefined if all its files are local. */
  get remote(): Remote | undefined {
    return this.engine.remote;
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

  /** Writes the rows as one batch. With `behind`, another thread may do so after this returns. */
  writePacked(rows: PackedRows, behind: boolean): void {
    if (this.journal) unpackRows(rows, this.journal);
    if (behind && this.engine.writeBehind?.(rows)) return;
    unpackRows(rows, this.engine);
    this.engine.write();
  }

  settle(): void {
    this.engine.settle?.();
  }

  deleteRange(bounds: Bounds): void {
    this.engine.deleteRange(bounds);
    this.journal?.deleteRange(bounds);
  }

  cut(): Cut {
    return this.engine.cut();
  }

  close(): Promise<void> {
    return this.engine.close();
  }
}

const RETIRE_POLL_MS = 1000;

/** A backend's shards. Two may become one, so look a shard up again after the event loop has turned. */
export class Layout {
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

  /** Whether any shard has files yet to arrive. */
  get isRemote(): boolean {
    return this.#all.some((shard) => shard.remote);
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

  /** Throws if the files that `needsDrain` waits for have failed to download since then. */
  assertDraining(since: number): void {
    for (const { remote, needsDrain } of this.#all) if (needsDrain) remote?.assertDraining(since);
  }

  /** Resolves when every shard has all its files. */
  async arrived(): Promise<void> {
    await Promise.all(this.#all.flatMap((shard) => shard.remote?.arrived() ?? []));
  }

  /** Fetches what these reads need of remote shards, off the event loop. Each run is within one key group. */
  async load(reads: Reads): Promise<void> {
    await Promise.all(this.#byRemote(reads).map(([remote, share]) => remote.load(share)));
  }

  loadBlocking(reads: Reads): void {
    for (const [remote, share] of this.#byRemote(reads)) remote.loadBlocking(share);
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

  #byRemote({ keys, runs }: Reads): [Remote, Reads][] {
    const shares = new Map<Remote, { keys: Uint8Array[]; runs: Reads['runs'][number][] }>();
    const shareOf = (key: Uint8Array) => {
      const { remote } = this.of(readKeyGroup(key));
      if (remote && !shares.has(remote)) shares.set(remote, { keys: [], runs: [] });
      return remote && shares.get(remote);
    };
    for (const key of keys) shareOf(key)?.keys.push(key);
    for (const run of runs) shareOf(run.gte)?.runs.push(run);
    return [...shares];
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
      void this.#closing.track(engine.close());
      this.#damaged ||= engine.damaged; // Closing waits for its last writes, which may find damage too.
    }
    if (this.#retired.size > 0)
      this.#retireTimer = setTimeout(() => this.#closeRetired(), RETIRE_POLL_MS).unref();
  }
}
