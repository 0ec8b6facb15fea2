// A lazy restore after `openBackend` has resolved. Each remote shard's files are downloaded, and a local
// engine that is opened on them takes its place. What the remote engines share goes with the last of them.
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import pLimit from 'p-limit';
import { onAbort, untilAborted } from '../../base/abort.js';
import { backoffMs } from '../../base/backoff.js';
import { backendClosed, hasCode, typed } from '../../base/errors.js';
import { InFlight } from '../../base/task-group.js';
import { filesOf, type StoredShard } from '../../format/handle.js';
import type { KeyGroupRange } from '../../format/key-groups.js';
import type { Layout } from '../layout.js';
import { CONCURRENT_OPENS, LocalEngine, type Site } from '../local-engine.js';
import { replaceEngine } from '../replace-engine.js';
import type { FetchClient } from './fetch-client.js';
import { RemoteEngine, type RemoteHost } from './remote-engine.js';
import type { RemoteFiles } from './remote-files.js';
import { Scratch } from './scratch.js';
import { Waiters } from './waiters.js';

export interface ArrivalRequest {
  readonly site: Site;
  readonly range: KeyGroupRange;
  readonly files: RemoteFiles;
  /** Of the store. */
  readonly location: string;
  /** A shard's whole files are not asked for until this has resolved. */
  readonly beforeArrival: ((range: KeyGroupRange) => Promise<unknown> | undefined) | undefined;
  readonly onArrived: () => void;
  readonly onBlocked: (durationMs: number) => void;
  /** It is tried again unless `final`. */
  readonly onFailure: (error: unknown, final: boolean) => void;
}

export class Arrival implements RemoteHost {
  readonly site: Site;
  readonly client: FetchClient;
  readonly location: string;
  readonly scratch: Scratch;
  readonly #request: ArrivalRequest;
  /** Engines that are yet to be replaced, and those that are yet to be closed. */
  readonly #remote = new Set<RemoteEngine>();
  readonly #open = new Set<RemoteEngine>();
  /** Its reason is why no more will arrive. */
  readonly #stop = new AbortController();
  readonly #waiters = new Waiters();
  readonly #tasks = new InFlight();
  readonly #openLimit = pLimit(CONCURRENT_OPENS);
  #setback: { readonly error: unknown; readonly at: number } | undefined;
  #basesWanted = 0;
  #released: Promise<void> | undefined;

  /** It takes over `files`. */
  constructor(request: ArrivalRequest) {
    const { site, range, files } = request;
    this.#request = request;
    this.site = site;
    this.client = files.client;
    this.location = request.location;
    const budget = { ...site.budgetOf(range), blockCacheBytes: 0 }; // The bases have the block caches.
    this.scratch = new Scratch(files.client, join(site.work, 'overlay'), budget);
  }

  get shardsRemote(): number {
    return this.#remote.size;
  }

  get scratchBytesEach(): number {
    return Math.round(this.scratch.memtableBytes / this.#open.size);
  }

  /** Serves at once. It is replaced by `run`. */
  engineFor(stored: StoredShard, range: KeyGroupRange): RemoteEngine {
    const engine = new RemoteEngine(this, stored, range);
    this.#remote.add(engine);
    this.#open.add(engine);
    return engine;
  }

  /** Resolves when every engine is replaced, or no more will be. `signal` stops it for good. */
  async run(shards: Layout, signal: AbortSignal | undefined): Promise<void> {
    const unlink = onAbort(signal, () => this.#end(signal?.reason));
    await this.#tasks.track(Promise.all([...this.#remote].map((engine) => this.#bring(shards, engine))));
    unlink();
  }

  /** It rejects as soon as any download fails, since this engine's may be queued behind that one. */
  async arrived(engine: RemoteEngine): Promise<void> {
    if (!this.#remote.has(engine)) return;
    this.assertSound();
    await this.client.holding(this.#waiters.until(() => !this.#remote.has(engine)));
  }

  hurry(engine: RemoteEngine): void {
    this.#request.files.hurry(filesOf([engine.stored]));
  }

  assertSound(since = Infinity): void {
    this.#stop.signal.throwIfAborted();
    if (this.#setback && this.#setback.at >= since) throw this.#setback.error;
  }

  failed(error: unknown): unknown {
    if (hasCode(error, 'CORRUPT', 'NOT_FOUND')) this.#fail(error);
    return this.#stop.signal.aborted ? this.#stop.signal.reason : error;
  }

  /** A job that has come to a second shard will come to them all, and should not wait for each in turn. */
  opening(): void {
    if (++this.#basesWanted === 2) for (const engine of this.#remote) engine.base.openInBackground();
  }

  blocked(durationMs: number): void {
    this.#request.onBlocked(durationMs);
  }

  async closed(engine: RemoteEngine): Promise<void> {
    this.#open.delete(engine);
    if (this.#open.size === 0) await this.#release();
  }

  /** Resolves when nothing is being fetched or replaced. The engines are closed by their owner, afterwards. */
  async stop(): Promise<void> {
    this.#end(backendClosed());
    await Promise.all([this.client.close(), this.#tasks.settled()]);
    if (this.#open.size === 0) await this.#release();
  }

  /** An outage is waited out, for as long as it takes. Damage ends the whole restore, as it would an eager one. */
  async #bring(shards: Layout, engine: RemoteEngine): Promise<void> {
    const { files, beforeArrival, onArrived, onFailure } = this.#request;
    const { signal } = this.#stop;
    const { range } = engine.lastCut;
    for (let failures = 1; this.#remote.has(engine) && !signal.aborted; failures++) {
      try {
        if (failures === 1) await untilAborted(beforeArrival?.(range), signal);
        await files.fetch(filesOf([engine.stored]));
        await this.#openLimit(() => this.#replace(shards, engine));
        onArrived();
      } catch (cause) {
        if (signal.aborted) return;
        const error = typed(cause, `restore into ${this.site.work}`);
        if (this.client.hasEnded || !hasCode(error, 'UNAVAILABLE', 'INVALID')) return this.#fail(error);
        this.#setback = { error, at: performance.now() };
        this.#waiters.fail(error);
        onFailure(error, false);
        await untilAborted(setTimeout(backoffMs(failures), undefined, { ref: false }), signal).catch(
          () => {},
        );
      }
    }
  }

  async #replace(shards: Layout, engine: RemoteEngine): Promise<void> {
    const shard = shards.of(engine.lastCut.range.start);
    await replaceEngine(shards, [shard], this.#stop.signal, (keep) =>
      LocalEngine.open(this.site, keep(shard.cut())),
    );
    engine.replaced();
    this.#remote.delete(engine);
    this.#waiters.check();
  }

  #fail(error: unknown): void {
    if (this.#stop.signal.aborted || this.#remote.size === 0) return;
    this.#end(error);
    this.#request.onFailure(error, true);
  }

  #end(reason: unknown): void {
    this.#stop.abort(reason);
    this.#waiters.fail(reason);
    void this.client.close();
  }

  #release(): Promise<void> {
    return (this.#released ??= this.client.close().then(() => this.scratch.close()));
  }
}
