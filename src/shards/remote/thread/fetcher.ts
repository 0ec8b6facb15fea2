import { mkdirSync } from 'node:fs';
import { setTimeout } from 'node:timers/promises';
import pLimit from 'p-limit';
import { untilAborted } from '../../../base/abort.js';
import { backendClosed, hasCode, KeyGroupsError } from '../../../base/errors.js';
import { InFlight } from '../../../base/task-group.js';
import { LANES } from '../../../files/fetch-file.js';
import { Liveness } from '../../../format/liveness.js';
import { Database, type DatabaseLoan } from '../../../rocksdb/database.js';
import { writeManifest } from '../../../rocksdb/manifest.js';
import type { Hole } from '../../../rocksdb/table.js';
import type { DatabaseBudget } from '../../../rocksdb/tuning.js';
import type { Reads } from '../../engine.js';
import type { LogIndex } from '../logged-rows.js';
import type { BasePlan, FetchCalls, FetchSetup } from '../protocol.js';
import { Download, type Downloader } from './download.js';
import { impatientStore } from './impatient-store.js';
import { makeWayFor, wayClear } from './right-of-way.js';
import { SparseBase } from './sparse-base.js';

/** A caller who has just got a backend, a base or a block is soon back, and should not find every lane taken. */
const LINGER_MS = 50;
/** An open holds one of libuv's four threads. */
const CONCURRENT_BACKGROUND_OPENS = 2;
const CONCURRENT_LOADS = 64;

/** Does one restore's work on the fetch thread. */
export class Fetcher implements FetchCalls {
  readonly #stop = new AbortController();
  readonly #downloader: Downloader;
  readonly #downloads: ReadonlyMap<string, Download>;
  readonly #bases = new Map<string, SparseBase>();
  readonly #backgroundOpens = pLimit(CONCURRENT_BACKGROUND_OPENS);
  readonly #loads = pLimit(CONCURRENT_LOADS);
  readonly #patienceMs: number;
  readonly #readBefore = new Set<SparseBase>();
  #scratch: Promise<unknown> | undefined;
  #lastOutage: { readonly error: unknown } | undefined;

  constructor({ recipe, files, patienceMs, tally }: FetchSetup) {
    const { large, small } = LANES;
    const downloader = (this.#downloader = {
      store: impatientStore(recipe, patienceMs),
      lanes: {
        large: pLimit(large),
        small: pLimit(small),
        hurried: pLimit(large),
        opening: pLimit(2 * small),
      },
      running: new InFlight(),
      tally,
      signal: this.#stop.signal,
    });
    this.#downloads = new Map(files.map((wanted) => [wanted.file.id, new Download(wanted, downloader)]));
    this.#patienceMs = patienceMs;
    makeWayFor(setTimeout(LINGER_MS));
  }

  async download(fileIds: readonly string[]): Promise<void> {
    await this.#explained(Promise.all(fileIds.map((id) => this.#downloads.get(id)!.fetch())));
  }

  async hurry(fileIds: readonly string[]): Promise<void> {
    for (const id of fileIds) this.#downloads.get(id)!.hurry('hurried');
  }

  async open(plan: BasePlan, waiting: boolean): Promise<LogIndex> {
    this.#stop.signal.throwIfAborted();
    const base =
      this.#bases.get(plan.loan.path) ??
      new SparseBase(plan, this.#downloader, ({ id }) => this.#downloads.get(id)!);
    this.#bases.set(plan.loan.path, base);
    if (!waiting) return this.#backgroundOpens(() => Promise.resolve(wayClear()).then(() => base.open()));
    const opened = base.open();
    makeWayFor(opened.then(() => setTimeout(LINGER_MS)));
    return this.#explained(opened);
  }

  async openScratch(loan: DatabaseLoan, budget: DatabaseBudget, waiting: boolean): Promise<void> {
    if (!waiting) await untilAborted(wayClear(), this.#stop.signal);
    this.#stop.signal.throwIfAborted();
    if (!this.#scratch) {
      mkdirSync(loan.path, { recursive: true });
      writeManifest(loan.path, { tables: [], logs: [], tableSequence: 0 }); // It saves RocksDB five syncs.
      this.#scratch = this.#downloader.running.track(Database.openLent(loan, budget));
    }
    await this.#scratch;
  }

  fill(dir: string, hole: Hole): Promise<void> {
    const base = this.#bases.get(dir)!;
    return this.#waitedFor(base, base.fill(hole));
  }

  async load(dir: string, { keys, runs }: Reads): Promise<void> {
    const base = this.#bases.get(dir)!;
    const reads = [...keys.map((key) => () => base.get(key)), ...runs.map((run) => () => base.scan(run))];
    // Once one read has given up on the store, those that are queued would each wait for it in turn.
    const before = this.#lastOutage;
    const load = async (read: () => Promise<unknown>): Promise<void> => {
      if (this.#lastOutage !== before) throw this.#lastOutage!.error;
      await read().catch((error: unknown) => {
        if (!hasCode(error, 'CLOSED')) this.#lastOutage = { error }; // Each base is closed as its files arrive.
        throw error;
      });
    };
    await this.#waitedFor(base, Promise.all(reads.map((read) => this.#loads(load, read))));
  }

  async release(dir: string): Promise<void> {
    await this.#bases.get(dir)?.release();
  }

  async stop(): Promise<void> {
    this.#stop.abort(backendClosed());
    await Promise.all([...this.#bases.values()].map((base) => base.release()));
    await this.#downloader.running.settled();
  }

  /** Only a base's first reads pause downloads. A job that catches up reads without end, and needs its files. */
  #waitedFor<T>(base: SparseBase, reads: Promise<T>): Promise<T> {
    if (!this.#readBefore.has(base)) makeWayFor(reads.then(() => setTimeout(LINGER_MS)));
    this.#readBefore.add(base);
    return this.#explained(reads);
  }

  /** Objects that no retained checkpoint needs are collected, and that is not damage. */
  async #explained<T>(work: Promise<T>): Promise<T> {
    try {
      return await work;
    } catch (error) {
      if (!hasCode(error, 'CORRUPT') || !(await this.#hasExpired().catch(() => false))) throw error;
      const what = `${this.#downloader.store.location} no longer retains the checkpoint that is being restored`;
      throw new KeyGroupsError('NOT_FOUND', `${what}; reopen the backend from a retained one`);
    }
  }

  async #hasExpired(): Promise<boolean> {
    const { store } = this.#downloader;
    const signal = AbortSignal.timeout(this.#patienceMs);
    const liveness = await untilAborted(Liveness.latest(store, undefined, signal), this.#stop.signal);
    const missing = [...this.#downloads.values()].filter((download) => !download.hasArrived);
    return missing.some(({ file }) =>
      file.parts.some(({ object }) => !liveness || liveness.isGarbage(object)),
    );
  }
}
