// The fetch thread. For each lazy restore it downloads the files, opens the bases, and fills the holes that reads meet.
import { subscribe } from 'node:diagnostics_channel';
import { setDefaultResultOrder } from 'node:dns';
import { mkdirSync } from 'node:fs';
import { setDefaultAutoSelectFamily } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import tls from 'node:tls';
import { isDeepStrictEqual } from 'node:util';
import type { MessagePort } from 'node:worker_threads';
import pLimit from 'p-limit';
import { onAbort, untilAborted } from '../../base/abort.js';
import type { DiagnosticEvents } from '../../base/diagnostics.js';
import { hasCode, KeyGroupsError, messageOf } from '../../base/errors.js';
import { workerFailure } from '../../base/worker-pool.js';
import { Downloader, downloadsResumed, pauseDownloadsFor } from '../../files/download.js';
import { Liveness } from '../../format/liveness.js';
import { Database, type DatabaseLoan } from '../../rocksdb/database.js';
import { writeManifest } from '../../rocksdb/manifest.js';
import type { DatabaseBudget } from '../../rocksdb/tuning.js';
import { abandon, chunksOf } from '../../store/bodies.js';
import { directoryStore } from '../../store/directory-store.js';
import type { GetOptions, ObjectStore, StoreRecipe } from '../../store/object-store.js';
import { environmentAccess } from '../../store/s3/client.js';
import { s3Store } from '../../store/s3/s3-store.js';
import type { Reads } from '../engine.js';
import type {
  Connection,
  DefaultCertificates,
  FetchSetup,
  Reply,
  Request,
  ThreadSettings,
} from './fetch-client.js';
import type { LogIndex } from './layers.js';
import { type BasePlan, type Repair, SparseShard } from './sparse-shard.js';

const HEARTBEAT_MS = 1000;
/** A caller who has just got a backend, a base or a block is soon back, and should not find every lane taken. */
const LINGER_MS = 50;
/** An open holds one of libuv's four threads. */
const CONCURRENT_BACKGROUND_OPENS = 2;
const CONCURRENT_LOADS = 64;

export function serve(parent: MessagePort, settings: ThreadSettings | undefined): void {
  if (settings) adopt(settings);
  // Channels belong to a thread, and the subscribers are on the other one.
  subscribe('keygroups:retry', (message) => {
    const event = message as DiagnosticEvents['keygroups:retry'];
    parent.postMessage({ ...event, error: new Error(messageOf(event.error)) });
  });
  parent.on('message', serveRestore);
}

function adopt(settings: ThreadSettings): void {
  const defaults = tls as DefaultCertificates;
  if (!isDeepStrictEqual(settings.certificates, defaults.getCACertificates?.('default')))
    defaults.setDefaultCACertificates?.(settings.certificates!);
  Object.assign(tls, settings.tls);
  setDefaultResultOrder(settings.addressOrder);
  setDefaultAutoSelectFamily(settings.autoSelectFamily);
}

function serveRestore({ setup, port, blockedPort, pulse }: Connection): void {
  const calls = new FetchCalls(setup);
  const beat = (): void => {
    Atomics.add(pulse, 0, 1);
    Atomics.notify(pulse, 0);
  };
  const heartbeat = setInterval(beat, HEARTBEAT_MS);

  async function answer({ id, method, args, blocked }: Request): Promise<void> {
    let reply: Reply;
    try {
      reply = { id, result: await Reflect.apply(calls[method].bind(calls), undefined, args) };
    } catch (error) {
      reply = { id, failure: workerFailure(error, 'fetch restored files') };
    }
    (blocked ? blockedPort : port).postMessage(reply);
    if (blocked) beat();
  }
  port.on('message', (request: Request) => void answer(request)).on('close', () => clearInterval(heartbeat));
}

/** What the thread does for one lazy restore. A base is named by its folder. */
export class FetchCalls {
  readonly #downloader: Downloader;
  readonly #bases = new Map<string, SparseShard>();
  readonly #backgroundOpens = pLimit(CONCURRENT_BACKGROUND_OPENS);
  readonly #loads = pLimit(CONCURRENT_LOADS);
  readonly #patienceMs: number;
  readonly #readBefore = new Set<SparseShard>();
  #scratch: Promise<unknown> | undefined;
  #lastOutage: { readonly error: unknown } | undefined;

  constructor(setup: FetchSetup) {
    this.#downloader = new Downloader(impatientStore(setup.recipe, setup.patienceMs), setup);
    this.#patienceMs = setup.patienceMs;
    pauseDownloadsFor(sleep(LINGER_MS));
  }

  /** Resolves when these files are in the cache, verified. After a failure it can be called again. */
  download(fileIds: readonly string[]): Promise<void> {
    return this.#explained(this.#downloader.download(fileIds));
  }

  async hurry(fileIds: readonly string[]): Promise<void> {
    for (const id of fileIds) this.#downloader.of(id).hurry('hurried');
  }

  /** Opens a base unless it is open. With `waiting`, it goes before all that nobody waits for. */
  async open(plan: BasePlan, waiting: boolean): Promise<LogIndex> {
    this.#downloader.signal.throwIfAborted();
    const base = this.#bases.get(plan.loan.path) ?? new SparseShard(plan, this.#downloader);
    this.#bases.set(plan.loan.path, base);
    if (!waiting) return this.#backgroundOpens(() => downloadsResumed().then(() => base.open()));
    const opened = base.open();
    pauseDownloadsFor(opened.then(() => sleep(LINGER_MS)));
    return this.#explained(opened);
  }

  /** The same for an empty database. */
  async openScratch(loan: DatabaseLoan, budget: DatabaseBudget, waiting: boolean): Promise<void> {
    if (!waiting) await untilAborted(downloadsResumed(), this.#downloader.signal);
    this.#downloader.signal.throwIfAborted();
    if (!this.#scratch) {
      mkdirSync(loan.path, { recursive: true });
      writeManifest(loan.path, { tables: [], logs: [], tableSequence: 0 }); // It saves RocksDB five syncs.
      this.#scratch = this.#downloader.running.track(Database.openLent(loan, budget));
    }
    await this.#scratch;
  }

  /** Fetches the block that a read failed on. */
  fill(dir: string, repair: Repair): Promise<void> {
    const base = this.#bases.get(dir)!;
    return this.#waitedFor(base, base.fill(repair));
  }

  /** Fetches every block that these reads need, and resolves to about how many that were. */
  async load(dir: string, { keys, runs }: Reads): Promise<number> {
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
    const { misses } = base;
    await this.#waitedFor(base, Promise.all(reads.map((read) => this.#loads(load, read))));
    return base.misses - misses;
  }

  /** Resolves when the thread no longer uses the base. */
  async release(dir: string): Promise<void> {
    await this.#bases.get(dir)?.release();
  }

  /** Resolves when the thread no longer uses any base or file. Every other call then fails. */
  async stop(): Promise<void> {
    const closed = this.#downloader.close();
    await Promise.all([...this.#bases.values()].map((base) => base.release()));
    await closed;
  }

  /** Only a base's first reads pause downloads. A job that catches up reads without end, and needs its files. */
  #waitedFor<T>(base: SparseShard, reads: Promise<T>): Promise<T> {
    if (!this.#readBefore.has(base)) pauseDownloadsFor(reads.then(() => sleep(LINGER_MS)));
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
    const liveness = await untilAborted(Liveness.latest(store, undefined, signal), this.#downloader.signal);
    return this.#downloader.missing.some((file) =>
      file.parts.some(({ object }) => !liveness || liveness.isGarbage(object)),
    );
  }
}

type Body = ReturnType<ObjectStore['get']>;

/**
 * Opens a store whose reads fail once they have had no byte for `patienceMs`. Left alone, S3's retries go on
 * for minutes and a hung mount for ever, while a read holds the event loop.
 */
function impatientStore(recipe: StoreRecipe, patienceMs: number): ObjectStore {
  if ('s3' in recipe && recipe.route)
    environmentAccess(recipe.s3).routes!.set(recipe.s3.bucket, recipe.route);
  // One connection that has gone silent should be tried again before patience runs out.
  const stallMs = Math.ceil(0.4 * patienceMs);
  const store =
    's3' in recipe
      ? s3Store({ ...recipe.s3, stallTimeoutMs: Math.min(recipe.s3.stallTimeoutMs, stallMs) })
      : directoryStore(recipe.directory);

  async function read(name: string, options: GetOptions, call: (options: GetOptions) => Body): Body {
    const controller = new AbortController();
    const { signal } = controller;
    const unlink = onAbort(options.signal, () => controller.abort(options.signal?.reason));
    const giveUp = (): void => {
      const message = `${store.location} has sent nothing of ${name} for ${patienceMs} ms; check the store, and retry`;
      controller.abort(new KeyGroupsError('UNAVAILABLE', message));
    };
    const inTime = <T>(step: Promise<T>): Promise<T> => {
      const timer = setTimeout(giveUp, patienceMs);
      return untilAborted(step, signal).finally(() => clearTimeout(timer));
    };
    let chunks: AsyncIterator<Uint8Array> | undefined;
    try {
      chunks = (await inTime(call({ ...options, signal })))?.[Symbol.asyncIterator]();
    } finally {
      if (!chunks) unlink();
    }
    if (!chunks) return undefined;
    const source = {
      read: async () => (await inTime(chunks.next())).value as Uint8Array | undefined,
      release: () => (unlink(), abandon(chunks)),
    };
    return chunksOf(source, signal, (error) => error);
  }

  return {
    ...store,
    get: (name, options = {}) => read(name, options, (options) => store.get(name, options)),
    getRange: (name, range, options = {}) =>
      read(name, options, (options) => store.getRange!(name, range, options)),
  };
}
