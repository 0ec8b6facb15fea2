import { checkInteger } from '../base/arguments.js';
import { Truncator } from '../changelog/truncator.js';
import type { ChangelogWriter } from '../changelog/writer.js';
import type { ChangelogMark } from '../checkpoint/changelog-mark.js';
import { FORMAT } from '../checkpoint/envelope.js';
import { type HandleRecord, objectsOf, sumOfSizes } from '../checkpoint/handle.js';
import type { Handle, StateKind } from '../checkpoint/types.js';
import { publish } from '../base/diagnostics.js';
import { hasCode, invalid, typed } from '../base/errors.js';
import type { Key } from '../key-groups/hash.js';
import type { KeyGroupRange } from '../key-groups/range.js';
import { BackgroundClip } from '../restore/background-clip.js';
import type { Meter } from '../restore/meter.js';
import type { ChangelogReport, RestoreReport } from '../restore/types.js';
import type { Database } from '../rocksdb/database.js';
import type { LocalDirectory } from '../files/local-directory.js';
import { Snapshotter, type UploadedShards } from '../snapshot/snapshotter.js';
import type { Keyspace } from '../buffer/keyspace.js';
import { type StateCatalog, StateRegistry } from '../state/registry.js';
import type { ListState, MapState, StateOptions, Timers, ValueState } from '../state/types.js';
import { InFlight, inTaskGroup } from '../base/task-group.js';
import { checkBarrierOptions } from './barrier-options.js';
import { OffsetBook } from './offset-book.js';
import type { OpenShards } from './open-shards.js';
import type { Choice, Settings } from './prepare.js';
import type { Backend, BackendStats, SnapshotOptions } from './types.js';

/** What a restore with a changelog adds to the shards. */
export interface Replayed {
  /** The backend closes it and its log. Undefined if the changelog was only read. */
  readonly writer: ChangelogWriter | undefined;
  readonly report: ChangelogReport;
  readonly catalogs: readonly StateCatalog[];
}

/** Ties a restored range's state and snapshots together, and owns their lifetime. */
export class LocalBackend implements Backend {
  readonly operator: string;
  readonly keyGroups: number;
  readonly range: KeyGroupRange;
  readonly restored: RestoreReport;
  readonly hasChangelog: boolean;
  readonly #dir: string;
  readonly #cells: number;
  readonly #local: LocalDirectory;
  readonly #keyspace: Keyspace;
  readonly #registry: StateRegistry;
  readonly #snapshotter: Snapshotter;
  readonly #offsets: OffsetBook;
  readonly #clip: BackgroundClip;
  readonly #changelog: ChangelogWriter | undefined;
  readonly #truncator: Truncator | undefined;
  /** For light handles, which are made without reading the store. */
  readonly #storeId: string | null;
  readonly #snapshots = new InFlight();
  readonly #counts = { snapshots: 0, snapshotsFailed: 0, bytesUploaded: 0, lastPauseMs: 0 };
  #foundDamage = false;
  #closed: Promise<void> | undefined;

  constructor(settings: Settings, choice: Choice, open: OpenShards, meter: Meter, replayed?: Replayed) {
    const { checkpoint } = choice;
    const { local, plan, shards, keyspace } = open;
    const { dir, store } = settings;
    const captures = shards.map(({ capture }) => capture);
    const strays = shards.flatMap(({ strays }) => strays);
    this.operator = settings.operator;
    this.keyGroups = choice.keyGroups;
    this.range = plan.range;
    this.restored = Object.assign(meter.report(checkpoint, plan), replayed && { changelog: replayed.report });
    this.#dir = dir;
    this.#cells = choice.cells;
    this.#local = local;
    this.#keyspace = keyspace;
    this.#registry = new StateRegistry(keyspace, settings.now, replayed?.catalogs ?? choice.sources);
    this.#snapshotter = new Snapshotter(store, local.cache, captures, local.cache.names);
    this.#offsets = new OffsetBook(checkpoint);
    this.#clip = new BackgroundClip(strays, meter, dir);
    this.#storeId = choice.job?.storeId ?? null;
    const writer = (this.#changelog = replayed?.writer);
    this.hasChangelog = writer !== undefined;
    this.#truncator = writer?.log.truncates ? new Truncator(writer.log, store, writer.partitions) : undefined;
  }

  /** For tools that move stored rows as they are. What they write is not entered in the catalog. */
  static keyspaceOf(backend: Backend): Keyspace {
    return (backend as LocalBackend).#keyspace;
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

  timers<K extends Key = Key>(name: string): Timers<K> {
    return this.#registry.timers(name);
  }

  states(): { name: string; kind: StateKind }[] {
    this.#keyspace.assertUsable();
    return this.#registry.catalog().states.map(({ name, kind }) => ({ name, kind }));
  }

  drop(name: string): void {
    this.#registry.drop(name);
  }

  snapshot(options: SnapshotOptions): Promise<Handle> {
    return this.#snapshots.track(this.#snapshot(options));
  }

  confirm(checkpointId: number): void {
    this.#keyspace.assertUsable();
    this.#snapshotter.confirm(checkId(checkpointId));
  }

  async idle(): Promise<void> {
    this.#keyspace.assertUsable();
    await this.#clip.idle();
  }

  stats(): BackendStats {
    this.#keyspace.assertUsable();
    const { shards, counts } = this.#keyspace;
    const sum = (read: (db: Database) => number): number =>
      shards.reduce((total, { db }) => total + read(db), 0);
    return {
      shards: shards.length,
      tableBytes: sum((db) => db.property('live-sst-files-size')),
      memtableBytes: sum((db) => db.property('size-all-mem-tables')),
      indexBytes: sum((db) => db.property('estimate-table-readers-mem')),
      openIterators: sum((db) => db.openIterators),
      ...counts,
      ...this.#counts,
      keysExpired: this.#registry.keysExpired,
      clipping: this.#clip.running,
      changelogPendingBytes: this.#changelog?.pendingBytes ?? 0,
      changelogBytesSinceSnapshot: this.#changelog?.bytesSinceSnapshot ?? 0,
    };
  }

  close(): Promise<void> {
    return (this.#closed ??= this.#close());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Everything before the first `await` is the barrier. */
  async #snapshot(options: SnapshotOptions): Promise<Handle> {
    const start = performance.now();
    this.#keyspace.assertUsable();
    const { offsets, meta, light, signal } = checkBarrierOptions(options);
    if (light && !this.#changelog)
      throw invalid(`The backend in ${this.#dir} has no changelog; open it with one, or leave out light`);
    const checkpointId = checkId(options.checkpointId);
    const { operator, keyGroups, range } = this;
    const event = { dir: this.#dir, operator, checkpointId, pauseMs: 0, bytesUploaded: 0 };
    try {
      const offsetsFor = this.#offsets.atBarrier(checkpointId, offsets);
      const { states, listSequence } = this.#registry.catalog();
      this.#keyspace.flush();
      const upload = this.#cut(checkpointId, light, signal);
      event.pauseMs = this.#counts.lastPauseMs = performance.now() - start;

      const { storeId, shards, bytesUploaded, changelog } = await upload;
      const handle: HandleRecord = {
        format: FORMAT,
        storeId,
        checkpointId,
        operator,
        keyGroups,
        cells: this.#cells,
        range,
        bytes: sumOfSizes(objectsOf([{ shards }]).values()),
        bytesUploaded,
        offsets: offsetsFor(storeId),
        ...(meta === undefined ? {} : { meta }),
        states: [...states],
        listSequence,
        shards,
        ...(changelog && { changelog }),
      };
      this.#truncator?.afterBarrier(light);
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

  /** Cuts the shards and the changelog at once, so that they agree. */
  #cut(
    checkpointId: number,
    light: boolean,
    signal: AbortSignal | undefined,
  ): Promise<UploadedShards & { changelog?: ChangelogMark }> {
    const writer = this.#changelog;
    if (!writer) return this.#snapshotter.take(checkpointId, signal);
    return inTaskGroup(signal, async (group) => {
      const [changelog, uploaded] = await Promise.all([
        group.run(() => writer.cut(light, group.signal)),
        light
          ? { storeId: this.#storeId, shards: [], bytesUploaded: 0 }
          : group.run(() => this.#snapshotter.take(checkpointId, group.signal)),
      ]);
      return { ...uploaded, changelog };
    });
  }

  async #close(): Promise<void> {
    const { shards } = this.#keyspace;
    this.#keyspace.close();
    this.#registry.close();
    await this.#clip.stop(); // A worker that outlived its database would crash the process.
    await Promise.all([this.#snapshots.settled(), ...shards.map(({ db }) => db.close())]);
    await this.#changelog?.close();
    await this.#truncator?.close();
    await this.#changelog?.log.close();
    try {
      await this.#local.release(this.#foundDamage || shards.some(({ db }) => db.damaged));
    } catch (error) {
      throw typed(error, `clean up ${this.#dir}`);
    }
  }
}

function checkId(checkpointId: number): number {
  return checkInteger('checkpointId', checkpointId, 1, Number.MAX_SAFE_INTEGER);
}
