import { checkInteger } from '../base/arguments.js';
import { type Cleanup, InFlight } from '../base/task-group.js';
import { publish } from '../base/diagnostics.js';
import { hasCode, invalid, typed } from '../base/errors.js';
import { checkFields, parseOptions, Signal } from '../base/options.js';
import { Keyspace, type Supervisor } from '../rows/keyspace.js';
import type { OpenChangelog } from '../changelog/open.js';
import type { ChangelogWriter } from '../changelog/writer.js';
import { type CheckpointRecord, handedOn } from '../format/checkpoint.js';
import { type HandleRecord, objectsOf, sumOfSizes } from '../format/handle.js';
import { split, type Key, type KeyGroupRange } from '../format/key-groups.js';
import { FORMAT } from '../format/objects.js';
import type { Handle, StateKind } from '../format/types.js';
import type { Laziness, RestoreReport } from '../shards/report.js';
import { Maintenance } from '../shards/maintenance.js';
import { type DraftOptions, ON_DRAFT, Snapshotter } from '../files/snapshot.js';
import type { UploadedShards } from '../files/upload.js';
import { StateRegistry } from '../state/registry.js';
import type { ListState, MapState, StateOptions, Timers, ValueState } from '../state/types.js';
import { BackPressure } from './back-pressure.js';
import { checkBarrierOptions, SNAPSHOT_OPTIONS } from './barrier-options.js';
import { OffsetBook } from './offset-book.js';
import { rowCacheBytes } from './memory.js';
import type { Opening, OpenShards } from './open-shards.js';
import type { Backend, BackendStats, SnapshotOptions } from './types.js';

/** Ties a restored range's state and snapshots together, and owns their lifetime. */
export class LocalBackend implements Backend {
  readonly operator: string;
  readonly keyGroups: number;
  readonly range: KeyGroupRange;
  readonly restored: RestoreReport;
  readonly hasChangelog: boolean;
  readonly #dir: string;
  readonly #cells: number;
  readonly #cleanup: Cleanup;
  readonly #keyspace: Keyspace;
  readonly #registry: StateRegistry;
  readonly #snapshotter: Snapshotter;
  readonly #offsets: OffsetBook;
  readonly #checkpoint: CheckpointRecord | undefined;
  readonly #maintenance: Maintenance;
  readonly #changelog: ChangelogWriter | undefined;
  readonly #backPressure: BackPressure;
  readonly #snapshots = new InFlight();
  readonly #counts = { snapshots: 0, snapshotsFailed: 0, bytesUploaded: 0, lastPauseMs: 0 };
  #foundDamage = false;
  #closed: Promise<void> | undefined;

  constructor(opening: Opening, { plan, layout, lazy }: OpenShards, changelog: OpenChangelog | undefined) {
    const { dir, store, checkpoint, sources, local, meter, cleanup } = opening;
    this.operator = opening.operator;
    this.keyGroups = opening.keyGroups;
    this.range = plan.range;
    this.restored = Object.assign(
      meter.report(checkpoint, plan, lazinessOf(opening, lazy)),
      changelog && { changelog: changelog.report },
    );
    this.hasChangelog = changelog?.writer !== undefined;
    this.#changelog = changelog?.writer;
    this.#dir = dir;
    this.#cells = opening.cells;
    this.#cleanup = cleanup;
    const cacheBytes = rowCacheBytes(opening.memoryBytes);
    const keyspace = new Keyspace(layout, { ...opening, cacheBytes, log: this.#changelog });
    this.#keyspace = keyspace;
    this.#offsets = new OffsetBook(checkpoint);
    this.#backPressure = new BackPressure(keyspace, [
      keyspace.shards,
      ...(this.#changelog ? [this.#changelog] : []),
    ]);
    this.#checkpoint = checkpoint;

    this.#snapshotter = new Snapshotter(store, local.cache, () => keyspace.shards.all, {
      head: opening.job,
      checkpoint: checkpoint && { ...checkpoint, handles: sources },
    });
    cleanup.defer(async () => {
      await this.#snapshots.settled();
      if (this.#foundDamage) local.cache.distrust();
    });

    this.#maintenance = new Maintenance(keyspace.shards, {
      grid: split({ start: 0, end: this.keyGroups }, this.#cells),
      limits: opening.upkeep,
      meter,
    });
    cleanup.defer(() => this.#maintenance.stop()); // A worker that outlived its database would crash the process.

    this.#registry = new StateRegistry(
      keyspace,
      opening.now,
      changelog?.catalog ? [changelog.catalog] : sources,
    );
    cleanup.defer(() => this.#registry.close());
  }

  /** For tools that move stored rows as they are. What they write is not entered in the catalog. */
  static keyspaceOf(backend: Backend): Keyspace {
    return (backend as LocalBackend).#keyspace;
  }

  static supervise(backend: Backend, supervisor: Supervisor): void {
    (backend as LocalBackend).#keyspace.supervisor = supervisor;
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
    return this.#registry.catalog().states.map(({ name, kind }) => ({ name, kind }));
  }

  drop(name: string): void {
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
      keysExpired: this.#registry.keysExpired,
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
    const { operator, keyGroups, range } = this;
    const event = { dir: this.#dir, operator, checkpointId, pauseMs: 0, bytesUploaded: 0 };
    try {
      const offsetsFor = this.#offsets.atBarrier(checkpointId, offsets);
      const { states, listSequence } = this.#registry.catalog();
      this.#keyspace.flush();
      const handleOf = ({ bytesUploaded, ...stored }: UploadedShards): HandleRecord => ({
        format: FORMAT,
        checkpointId,
        operator,
        keyGroups,
        cells: this.#cells,
        range,
        bytes: sumOfSizes(objectsOf([stored]).values()),
        bytesUploaded,
        offsets: offsetsFor(stored.storeId),
        ...(meta === undefined ? {} : { meta }),
        ...handedOn(this.#checkpoint, stored.storeId, meta),
        states: [...states],
        listSequence,
        ...stored,
      });
      // With a changelog there is no draft, since the handle also has to wait for the changelog's offsets.
      const onDraft = options[ON_DRAFT];
      const upload = this.#changelog
        ? this.#changelog.cut(
            light ? undefined : (signal) => this.#snapshotter.take(checkpointId, signal),
            signal,
          )
        : this.#snapshotter.take(checkpointId, signal, (draft) => onDraft?.(handleOf(draft)));
      event.pauseMs = this.#counts.lastPauseMs = performance.now() - start;

      const handle = handleOf(await upload);
      const { bytesUploaded } = handle;
      this.#counts.snapshots++;
      this.#counts.bytesUploaded += bytesUploaded;
      publish('keygroups:snapshot', { ...event, bytesUploaded, durationMs: performance.now() - start });
      return structuredClone(handle);
    } catch (cause) {
      const error = typed(cause, `snapshot ${this.#dir}`, signal);
      this.#foundDamage ||= hasCode(error, 'CORRUPT');
      this.#counts.snapshotsFailed++;
      publish('keygroups:snapshot', { ...event, durationMs: performance.now() - start, error });
      throw error;
    }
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

/** For the report. `asked` is what was decided before the checkpoint was read. */
function lazinessOf(asked: Laziness, lazy: boolean): Laziness {
  const noShard =
    asked.lazy && !lazy ? 'no stored shard is opened as it is, with logs that fit in memory' : undefined;
  const eagerBecause = asked.eagerBecause ?? noShard;
  return { lazy, ...(eagerBecause && { eagerBecause }) };
}
