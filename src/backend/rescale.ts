// Changes which key groups a running backend owns.
//
// No order of calls loses a write. A backend gives up no group that it wrote after the barrier, and takes no snapshot
// while a rescale is under way. Its handles say from which checkpoint it gained each group, and a commit refuses one
// that is out of date. Nothing here writes to the store, so a crash at any step leaves the last checkpoint whole.
import pLimit from 'p-limit';
import * as v from 'valibot';
import { inTurnOf, untilAborted, withLinkedAbort } from '../base/abort.js';
import { backendClosed, invalid, KeyGroupsError, typed } from '../base/errors.js';
import { callback, CheckedLater, parseOptions, type Schemas, Signal } from '../base/options.js';
import { InFlight } from '../base/task-group.js';
import type { ChangelogWriter } from '../changelog/writer.js';
import {
  type CheckpointRecord,
  operatorsOf,
  parseCheckpoint,
  unknownOperator,
} from '../format/checkpoint.js';
import type { Gain } from '../format/handle.js';
import { findCheckpoint } from '../format/head.js';
import {
  checkRanges,
  groupsIn,
  intersectAll,
  isSame,
  type KeyGroupRange,
  subtract,
} from '../format/key-groups.js';
import { nonce } from '../format/objects.js';
import type { Checkpoint } from '../format/types.js';
import type { Keyspace } from '../rows/keyspace.js';
import { prepare } from '../shards/move.js';
import type { Prepared } from '../shards/prepared.js';
import { obstacleToLazy } from '../shards/remote/lazy-restore.js';
import { Meter, type RestoreReport } from '../shards/report.js';
import type { StateRegistry } from '../state/registry.js';
import { publishRestore, restoreTarget, withStoredPieces } from './restore.js';
import { followingLatest, type Target, targetIn } from './target.js';
import type { PrepareOptions, RescaleOptions } from './types.js';

const OPTIONS = {
  range: CheckedLater,
  from: CheckedLater,
  signal: Signal,
  onProgress: v.optional(callback<PrepareOptions['onProgress']>()),
} satisfies Schemas<PrepareOptions & RescaleOptions>;

interface Rescaled {
  /** What the backend was opened with. */
  readonly opened: Target;
  readonly keyspace: Keyspace;
  readonly registry: StateRegistry;
  readonly writer: ChangelogWriter | undefined;
  /** Told in the turn in which a rescale succeeds. */
  readonly onRescaled: (from: CheckpointRecord, meter: Meter) => void;
}

export class Rescaler {
  /** For the backend's handles. */
  gained: readonly Gain[] = [];
  /** Of the backend's own store, once that is known. */
  storeId: string | null | undefined;
  readonly #backend: Rescaled;
  /** Downloads take turns. A rescale needs the files of a `prepare` that is still running. */
  readonly #inTurn = pLimit(1);
  readonly #calls = new InFlight();
  readonly #stop = new AbortController();
  /** It stays until the next `prepare`, or until a rescale has succeeded. */
  #prepared: { readonly ranges: readonly KeyGroupRange[]; readonly shards: Prepared } | undefined;
  #isRescaling = false;

  constructor(backend: Rescaled) {
    const { job, checkpoint, source, store } = backend.opened;
    this.#backend = backend;
    this.storeId = job?.storeId ?? (source === store ? checkpoint?.storeId : undefined);
  }

  /** `what` needs the backend to know what it owns. */
  assertSettled(what: string): void {
    if (!this.#isRescaling) return;
    throw new KeyGroupsError(
      'BUSY',
      `The backend in ${this.#backend.opened.dir} is being rescaled; await that, then ${what}`,
    );
  }

  async prepare(options: PrepareOptions): Promise<void> {
    const { opened, keyspace } = this.#backend;
    const { dir, store, keyGroups } = opened;
    const { signal, onProgress } = parseOptions('options', options, OPTIONS);
    const wanted = checkRanges(options.range, keyGroups);
    const from = options.from === undefined ? undefined : this.#check(options.from);
    const catchUp = async (signal: AbortSignal): Promise<void> => {
      const ranges = subtract(wanted, keyspace.shards.ranges);
      const find = async (): Promise<Target> =>
        this.#targetIn(from ?? (await findCheckpoint(store, undefined, signal)).checkpoint, ranges, signal);
      const how = { groups: groupsIn(wanted), earlier: this.#prepared?.shards };
      const shards = await followingLatest(find, (target) =>
        withStoredPieces(target, new Meter(onProgress, dir), (pieces) =>
          prepare(keyspace.shards, pieces, how),
        ),
      );
      await this.#unprepare();
      this.#prepared = { ranges, shards };
    };
    await this.#call('prepare', signal, (linked) => inTurnOf(this.#inTurn, linked, () => catchUp(linked)));
  }

  /** Everything before the first `await` happens at the barrier. */
  async rescale(options: RescaleOptions): Promise<RestoreReport> {
    const { opened, keyspace, registry, writer, onRescaled } = this.#backend;
    const layout = keyspace.shards;
    const { signal, onProgress } = parseOptions('options', options, OPTIONS);
    const [before, wanted] = [layout.ranges, checkRanges(options.range, opened.keyGroups)];
    const after = isSame(wanted, before) ? before : wanted;
    const [gained, lost] = [subtract(after, before), subtract(before, after)];
    signal?.throwIfAborted();
    this.assertSettled('rescale again');
    const meter = new Meter(onProgress, opened.dir);
    let from: CheckpointRecord | undefined;

    // 1. Stop serving the groups that go. Their shards keep them, in case they have to be taken back.
    registry.own(intersectAll(before, after));
    this.#isRescaling = true;
    const move = async (signal: AbortSignal): Promise<RestoreReport> => {
      // 2. Wait for the checkpoint, which must have all that was written to them.
      from = this.#check(await untilAborted(options.from, signal));
      const written = keyspace.writtenAfter(from.id, lost);
      if (written !== undefined) {
        throw invalid(
          `Key group ${written} has writes that checkpoint ${from.id} lacks, so this backend cannot give it up; ` +
            'take a checkpoint and call rescale in the same turn',
        );
      }

      // 3. Restore the groups that come, as shards of their own. Once they are prepared, nothing is left to read lazily.
      const target = this.#targetIn(from, gained, signal);
      const { report, catalogs } = await inTurnOf(this.#inTurn, signal, () => {
        const lazy = target.lazy && subtract(gained, this.#prepared?.ranges ?? []).length > 0;
        layout.plannedGroups = groupsIn(after) || groupsIn(before);
        return restoreTarget(layout, writer, { ...target, lazy }, meter, this.#prepared?.shards);
      });

      // 4. Own them. This is the point of no return.
      signal.throwIfAborted();
      registry.own(after, catalogs);
      const by = nonce();
      this.gained = [
        ...this.gained.flatMap((gain) =>
          intersectAll([gain.range], after).map((range) => ({ ...gain, range })),
        ),
        ...gained.map((range) => ({ range, from: from!.id, by })),
      ];
      if (after !== before) writer?.rescaled();
      onRescaled(from, meter);
      this.#settle(after);
      void this.#calls.track(this.#unprepare());
      return report;
    };
    try {
      const report = await this.#call('rescale', signal, move, options.from);
      publishRestore(opened, from?.id, meter);
      return report;
    } catch (error) {
      this.#settle(before);
      if (!this.#stop.signal.aborted) registry.own(before);
      publishRestore(opened, from?.id, meter, { error });
      throw error;
    }
  }

  /** Resolves when nothing is being downloaded or opened. */
  async stop(): Promise<void> {
    this.#stop.abort(backendClosed(this.#backend.opened.dir));
    await this.#calls.settled();
    await this.#prepared?.shards.close();
  }

  /** Lets go of all that the backend holds beyond these key groups. */
  #settle(ranges: readonly KeyGroupRange[]): void {
    const { keyspace, writer } = this.#backend;
    keyspace.shards.plannedGroups = groupsIn(ranges);
    keyspace.shards.keepOnly(ranges);
    writer?.keepOnly(ranges);
    this.#isRescaling = false;
  }

  async #unprepare(): Promise<void> {
    const earlier = this.#prepared;
    this.#prepared = undefined;
    await earlier?.shards.close();
    void this.#backend.keyspace.shards.local.cache.prune();
  }

  #check(from: Checkpoint): CheckpointRecord {
    const { operator, keyGroups, store } = this.#backend.opened;
    const checkpoint = parseCheckpoint(from);
    if (checkpoint.keyGroups !== keyGroups || checkpoint.storeId !== (this.storeId ?? checkpoint.storeId))
      throw invalid(
        `Checkpoint ${checkpoint.id} is not from ${store.location}; pass one of this job's as from`,
      );
    const operators = operatorsOf(checkpoint.handles);
    if (!operators.includes(operator)) throw unknownOperator(operator, operators);
    return checkpoint;
  }

  /** What only applies to a backend's opening is left out. `signal` has no hold on what is restored lazily. */
  #targetIn(
    checkpoint: CheckpointRecord | undefined,
    ranges: readonly KeyGroupRange[],
    signal: AbortSignal,
  ): Target {
    const { opened, writer } = this.#backend;
    const { store, changelogs, lazyOptions } = opened;
    const obstacle = opened.lazy ? obstacleToLazy(store, opened.strategy) : opened.eagerBecause;
    const settings = {
      source: store,
      signal,
      cleanStart: false,
      lazy: opened.lazy && !obstacle,
      eagerBecause: obstacle,
      lazyOptions: { ...lazyOptions, signal: undefined },
      changelogs: changelogs && {
        ...changelogs,
        ...(writer && { fromChangelog: undefined }),
        adopt: false,
        bestEffort: false,
      },
    };
    return targetIn({ ...opened, ...settings }, checkpoint, ranges);
  }

  /** Runs `work` until the caller aborts it or the backend closes. An error of `from` is the caller's own. */
  async #call<T>(
    name: string,
    signal: AbortSignal | undefined,
    work: (signal: AbortSignal) => Promise<T>,
    from?: unknown,
  ): Promise<T> {
    const stop = this.#stop.signal;
    try {
      return await this.#calls.track(withLinkedAbort([signal, stop], (linked) => work(linked.signal)));
    } catch (error) {
      signal?.throwIfAborted();
      stop.throwIfAborted();
      await from;
      throw typed(error, `${name} ${this.#backend.opened.dir}`);
    }
  }
}
