import { checkInteger, checkFields, parseOptions, Signal } from '../base/options.js';
import { publish } from '../base/diagnostics.js';
import { hasCode, invalid, typed } from '../base/errors.js';
import { type Cleanup, InFlight } from '../base/task-group.js';
import { ignoreRejection } from '../base/user-code.js';
import type { ChangelogWriter } from '../changelog/writer.js';
import { type DraftOptions, ON_DRAFT, Snapshotter } from '../files/snapshot.js';
import type { UploadedShards } from '../files/upload.js';
import { handedOn } from '../format/checkpoint.js';
import { type HandleRecord, objectsOf, owning, sumOfSizes } from '../format/handle.js';
import { hull, type Key, type KeyGroupRange, split } from '../format/key-groups.js';
import type { Handle, StateKind } from '../format/types.js';
import { Keyspace, type Supervisor } from '../rows/keyspace.js';
import type { Layout } from '../shards/layout.js';
import { Maintenance } from '../shards/maintenance.js';
import type { Meter, RestoreReport } from '../shards/report.js';
import type { RowSink } from '../shards/write-behind.js';
import type { StateCatalog } from '../state/catalog.js';
import { StateRegistry } from '../state/registry.js';
import { StoredRows } from '../state/stored-rows.js';
import type { ListState, MapState, StateOptions, Timers, ValueState } from '../state/types.js';
import { BackPressure } from './back-pressure.js';
import { checkBarrierOptions, OffsetBook, SNAPSHOT_OPTIONS } from './barrier.js';
import { Rescaler } from './rescale.js';
import type { Restored } from './restore.js';
import type { Target } from './target.js';
import type { Backend, BackendStats, PrepareOptions, RescaleOptions, SnapshotOptions } from './types.js';

/** Of `memoryBytes`. The indexes of runs take up to a sixteenth, and RocksDB the rest: see `shardBudget`. */
const ROW_CACHE_SHARE = 0.25;

interface Opened {
  readonly target: Target;
  readonly layout: Layout;
  readonly writer: ChangelogWriter | undefined;
  readonly restored: Restored;
  readonly meter: Meter;
  readonly cleanup: Cleanup;
}

/** Ties a layout's state, snapshots and background work together, and owns their lifetime. */
export class LocalBackend implements Backend {
  readonly operator: string;
  readonly keyGroups: number;
  readonly restored: RestoreReport;
  readonly hasChangelog: boolean;
  readonly #dir: string;
  readonly #cells: number;
  readonly #cleanup: Cleanup;
  readonly #keyspace: Keyspace;
  readonly #registry: StateRegistry;
  readonly #snapshotter: Snapshotter;
  readonly #offsets: OffsetBook;
  readonly #maintenance: Maintenance;
  readonly #rescaler: Rescaler;
  readonly #changelog: ChangelogWriter | undefined;
  readonly #backPressure: BackPressure;
  readonly #snapshots = new InFlight();
  readonly #counts = { snapshots: 0, snapshotsFailed: 0, bytesUploaded: 0, lastPauseMs: 0 };
  #closed: Promise<void> | undefined;

  constructor({ target, layout, writer, restored, meter, cleanup }: Opened) {
    const { store, checkpoint, keyGroups, cells } = target;
    this.operator = target.operator;
    this.keyGroups = keyGroups;
    this.restored = restored.report;
    this.hasChangelog = writer !== undefined;
    this.#changelog = writer;
    this.#dir = target.dir;
    this.#cells = cells;
    this.#cleanup = cleanup;
    const cacheBytes = ROW_CACHE_SHARE * target.memoryBytes;
    const keyspace = (this.#keyspace = new Keyspace(layout, { ...target, cacheBytes, log: writer }));
    this.#offsets = new OffsetBook(checkpoint);
    this.#backPressure = new BackPressure(keyspace, writer ? [layout, writer] : [layout]);

    this.#snapshotter = new Snapshotter(store, layout.local.cache, {
      head: target.job,
      checkpoint: checkpoint && { ...checkpoint, handles: target.sources },
    });
    cleanup.defer(() => this.#snapshots.settled());

    const grid = split({ start: 0, end: keyGroups }, cells);
    this.#maintenance = new Maintenance(layout, { grid, limits: target.upkeep }, meter);
    cleanup.defer(() => this.#maintenance.stop());

    const registry = (this.#registry = new StateRegistry(keyspace, target.now));
    cleanup.defer(() => registry.expiry.close());
    registry.own(target.ranges, restored.catalogs);

    this.#rescaler = new Rescaler({
      opened: target,
      keyspace,
      registry,
      writer,
      onRescaled: (from, meter) => {
        this.#offsets.rescaled(from);
        this.#maintenance.meter = meter;
      },
    });
    cleanup.defer(() => this.#rescaler.stop());
  }

  get ranges(): readonly KeyGroupRange[] {
    return this.#keyspace.shards.ranges;
  }

  get range(): KeyGroupRange {
    return Object.freeze(hull(this.ranges));
  }

  get version(): number {
    return this.#keyspace.counts.writes + this.#keyspace.batches; // A range that is deleted is only a batch.
  }

  storedRows(name: string, kind: StateKind): StoredRows {
    return new StoredRows(this.#keyspace, name, kind);
  }

  supervise(supervisor: Supervisor): void {
    this.#keyspace.supervisor = supervisor;
  }

  logTo(log: RowSink): () => StateCatalog {
    this.#keyspace.log = log;
    return () => {
      const { states, listSequence } = this.#registry.catalog;
      this.#keyspace.flushToLog();
      return { states, listSequence };
    };
  }

  value<V, K extends Key = Key>(name: string, options?: StateOptions<V>): ValueState<V, K> {
    return this.#registry.value(name, options);
  }

  map<F extends Key, V, K extends Key = Key>(name: string, options?: StateOptions<V>): MapState<F, V, K> {
    return this.#registry.map(name, options);
  }

  list<V, K extends Key = Key>(name: string, options?: StateOptions<V>): ListState<V, K> {
    return this.#registry.list(name, options);
  }

  timers<K extends Key = Key>(name: string, options?: object): Timers<K> {
    if (options !== undefined) checkFields('The options of timers', options, {}); // Not even `ttlMs`.
    return this.#registry.timers(name);
  }

  states(): { name: string; kind: StateKind }[] {
    this.#keyspace.assertUsable();
    return this.#registry.catalog.states.map(({ name, kind }) => ({ name, kind }));
  }

  drop(name: string): void {
    this.#rescaler.assertSettled('drop the state'); // It would stay in the key groups that are on their way.
    this.#registry.drop(name);
  }

  async ready(keys?: Iterable<Key>): Promise<void> {
    this.#keyspace.assertUsable();
    if (keys !== undefined) return this.#registry.load(keys);
    await this.#keyspace.shards.arrived().catch(this.#keyspace.failed);
  }

  snapshot(options: SnapshotOptions): Promise<Handle> {
    this.#keyspace.supervisor?.assertMayManage();
    return this.#snapshots.track(this.#snapshot(options));
  }

  confirm(checkpointId: number): void {
    this.#keyspace.assertUsable();
    this.#snapshotter.confirm(checkId(checkpointId));
  }

  async prepare(options: PrepareOptions): Promise<void> {
    this.#assertManageable();
    return this.#rescaler.prepare(options);
  }

  async rescale(options: RescaleOptions): Promise<RestoreReport> {
    ignoreRejection(options?.from); // If this call is refused, nothing else may be listening.
    this.#assertManageable();
    return this.#rescaler.rescale(options);
  }

  load(): number[] {
    this.#keyspace.assertUsable();
    return Array.from(this.#keyspace.load);
  }

  get needsDrain(): boolean {
    return this.#backPressure.needsDrain;
  }

  drain(): Promise<void> {
    return this.#backPressure.drain();
  }

  async compact(options: { signal?: AbortSignal | undefined } = {}): Promise<void> {
    const { signal } = parseOptions('options', options, { signal: Signal });
    signal?.throwIfAborted();
    this.#keyspace.assertUsable();
    await this.#registry.expireAll(signal);
    await this.#maintenance.compact(signal);
  }

  async idle(): Promise<void> {
    this.#keyspace.flush();
    await this.#maintenance.idle();
  }

  stats(): BackendStats {
    this.#keyspace.assertUsable();
    const { shards, counts, watchedScans } = this.#keyspace;
    const shardStats = shards.stats();
    return {
      ...shardStats,
      openIterators: shardStats.openIterators + watchedScans,
      ...counts,
      ...this.#counts,
      ...this.#maintenance.stats(),
      changelogPendingBytes: this.#changelog?.pendingBytes ?? 0,
      changelogBytesSinceSnapshot: this.#changelog?.bytesSinceSnapshot ?? 0,
    };
  }

  close(): Promise<void> {
    this.#keyspace.supervisor?.assertMayManage();
    return (this.#closed ??= this.#close());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Everything before the first `await` is the barrier. */
  async #snapshot(options: SnapshotOptions & DraftOptions): Promise<Handle> {
    const start = performance.now();
    this.#keyspace.assertUsable();
    const { offsets, meta, light, signal } = checkBarrierOptions(options, SNAPSHOT_OPTIONS);
    if (light && !this.#changelog)
      throw invalid(`The backend in ${this.#dir} has no changelog; open it with one, or leave out light`);
    const checkpointId = checkId(options.checkpointId);
    this.#rescaler.assertSettled('take the checkpoint');
    const { operator, keyGroups, ranges } = this;
    const [{ gained }, { restored }] = [this.#rescaler, this.#offsets];
    const event = { dir: this.#dir, operator, checkpointId, pauseMs: 0, bytesUploaded: 0 };
    try {
      const offsetsFor = this.#offsets.atBarrier(checkpointId, offsets);
      const { states, listSequence } = this.#registry.catalog;
      this.#keyspace.barrier(checkpointId);
      const handleOf = ({ bytesUploaded, ...stored }: UploadedShards): HandleRecord => ({
        ...owning(ranges),
        checkpointId,
        operator,
        keyGroups,
        cells: this.#cells,
        ...(gained.length > 0 && { gained: [...gained] }),
        bytes: sumOfSizes(objectsOf([stored]).values()),
        bytesUploaded,
        offsets: offsetsFor(stored.storeId),
        ...(meta === undefined ? {} : { meta }),
        ...handedOn(restored, stored.storeId, meta),
        states: [...states],
        listSequence,
        ...stored,
      });
      // With a changelog there is no draft, since the handle also has to wait for the changelog's offsets.
      const onDraft = this.#changelog ? undefined : options[ON_DRAFT];
      const take = (signal: AbortSignal | undefined): Promise<UploadedShards> => {
        const cuts = this.#keyspace.shards.all.map((shard) => shard.cut());
        return this.#snapshotter.take(checkpointId, cuts, signal, (draft) => onDraft?.(handleOf(draft)));
      };
      const upload = this.#changelog ? this.#changelog.cut(light ? undefined : take, signal) : take(signal);
      event.pauseMs = this.#counts.lastPauseMs = performance.now() - start;

      const handle = handleOf(await upload);
      const { bytesUploaded } = handle;
      this.#rescaler.storeId = handle.storeId;
      this.#counts.snapshots++;
      this.#counts.bytesUploaded += bytesUploaded;
      publish('keygroups:snapshot', { ...event, bytesUploaded, durationMs: performance.now() - start });
      return structuredClone(handle);
    } catch (cause) {
      const error = typed(cause, `snapshot ${this.#dir}`, signal);
      if (hasCode(error, 'CORRUPT')) this.#keyspace.shards.local.cache.distrust();
      this.#counts.snapshotsFailed++;
      publish('keygroups:snapshot', { ...event, durationMs: performance.now() - start, error });
      throw error;
    }
  }

  #assertManageable(): void {
    this.#keyspace.assertUsable();
    this.#keyspace.supervisor?.assertMayManage();
  }

  async #close(): Promise<void> {
    this.#keyspace.close(); // From here on, every call throws CLOSED.
    try {
      await this.#cleanup.run();
    } catch (error) {
      throw typed(error, `clean up ${this.#dir}`);
    }
  }
}

function checkId(checkpointId: number): number {
  return checkInteger('checkpointId', checkpointId, 1, Number.MAX_SAFE_INTEGER);
}
