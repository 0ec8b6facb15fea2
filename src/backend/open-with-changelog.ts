// Restores a backend that was given a changelog: open a snapshot, replay, check that the log has not
// changed under the replay, trim. Only the trim writes, and only what is committed already.
import { checkOwner, newLogId } from '../changelog/identity.js';
import { InferredCatalog } from '../changelog/inferred-catalog.js';
import { Log } from '../changelog/log.js';
import {
  isOverdue,
  lengthOf,
  planReplay,
  type ReplayPlan,
  type Situation,
  type Stretch,
} from '../changelog/plan.js';
import { Recovery } from '../changelog/recovery.js';
import { replay } from '../changelog/replay.js';
import { ChangelogWriter } from '../changelog/writer.js';
import { partitionsOf } from '../checkpoint/changelog-mark.js';
import { readHead, retains } from '../checkpoint/head.js';
import { notRetained } from '../checkpoint/read.js';
import { hasCode, invalid, KeyGroupsError } from '../base/errors.js';
import type { Meter } from '../restore/meter.js';
import type { LocalDirectory } from '../files/local-directory.js';
import { LocalBackend } from './backend.js';
import { closingOnFailure, inDirectory, type OpenShards, openShards } from './open-shards.js';
import type { Choice, Settings } from './prepare.js';

const MAX_UNSENT_MEMORY_BYTES = 32 * 2 ** 20;
/** Each attempt rules out a snapshot or the log, unless the log's state keeps changing. */
const ATTEMPTS = 8;

/** Ends an attempt after which there may be another way. */
class Setback extends Error {
  /** So that the cache is checked again. */
  readonly code = 'CORRUPT';
}

export async function openWithChangelog(
  settings: Settings,
  choice: Choice,
  meter: Meter,
): Promise<LocalBackend> {
  const { changelog, fromChangelog, signal } = settings;
  const own = changelog && (await connectOwn(settings, choice));
  let other: Log | undefined;
  try {
    if (fromChangelog && choice.sources.length > 0)
      other = await Log.connect(fromChangelog, undefined, signal);
    return await new ChangelogRestore(settings, choice, meter, own, other ?? own).run();
  } catch (error) {
    await own?.close();
    throw error;
  } finally {
    await other?.close();
  }
}

async function connectOwn(settings: Settings, { job, keyGroups, sources, checkpoint }: Choice): Promise<Log> {
  const { changelog, store, operator, signal } = settings;
  if (!job)
    throw invalid(`${store.location} has no job yet; call openJob before opening a backend with a changelog`);
  const proposed = newLogId(keyGroups, job.storeId, operator);
  const log = await Log.connect(changelog!, proposed, signal);
  try {
    const inherited =
      checkpoint?.storeId === job.storeId && sources.some((handle) => handle.changelog?.log === log.id);
    checkOwner(log, proposed, inherited || (settings.adoptChangelog && sources.length === 0));
    return log;
  } catch (error) {
    await log.close();
    throw error;
  }
}

class ChangelogRestore {
  readonly #settings: Settings;
  readonly #choice: Choice;
  readonly #meter: Meter;
  /** The log that the backend writes, and the one that it is restored from. */
  readonly #own: Log | undefined;
  readonly #source: Log | undefined;
  readonly #ms = { replay: 0, trim: 0 };

  constructor(
    settings: Settings,
    choice: Choice,
    meter: Meter,
    own: Log | undefined,
    source: Log | undefined,
  ) {
    this.#settings = settings;
    this.#choice = choice;
    this.#meter = meter;
    this.#own = own;
    this.#source = source;
  }

  async run(): Promise<LocalBackend> {
    const { dir, source: store, adoptChangelog: adopt } = this.#settings;
    const log = this.#source;
    if (!log || !this.#choice.sources.every((handle) => handle.changelog))
      return inDirectory(dir, (local) => this.#fromUnloggedState(local));
    const recovery = await Recovery.begin({ ...this.#settings, ...this.#choice, log, store, adopt });
    for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
      try {
        return await inDirectory(dir, (local) => this.#attempt(log, recovery, local));
      } catch (error) {
        if (!(error instanceof Setback)) throw error;
      }
    }
    throw new KeyGroupsError('UNAVAILABLE', `${log.location} keeps changing under the restore; retry later`);
  }

  /** The changelog is being switched on, so it holds nothing that matters. */
  async #fromUnloggedState(local: LocalDirectory): Promise<LocalBackend> {
    const { checkpoint, sources } = this.#choice;
    const snapshot = sources.length > 0 ? checkpoint : undefined;
    const open = await openShards(this.#settings, this.#choice, snapshot, local, this.#meter);
    const plan = { snapshotId: snapshot?.id, replay: [], trim: [], exact: true, complete: false };
    return closingOnFailure(open, () => this.#finish(open, plan, undefined, 0, undefined));
  }

  async #attempt(log: Log, recovery: Recovery, local: LocalDirectory): Promise<LocalBackend> {
    const { signal } = this.#settings;
    let situation = await recovery.situation(local.cache.names);
    let plan = planReplay(situation);
    if ('fault' in plan) throw await this.#refusal(log, recovery, plan.fault);
    const { snapshotId, exact, replay: stretches } = plan;
    const open = await this.#openSnapshot(recovery, snapshotId, local);

    return closingOnFailure(open, async () => {
      const inferred = exact ? undefined : new InferredCatalog(this.#choice.sources);
      const [start, startedAt] = [performance.now(), Date.now()];
      const { records, compacted, damage } = await replay({
        log,
        stretches,
        shards: open.keyspace.shards,
        signal,
        advance: this.#progress('replay', stretches),
        onRecord: inferred && ((record) => inferred.add(record)),
      });
      this.#ms.replay += performance.now() - start;
      if (damage && !situation.committed && !situation.bestEffort) throw damage;
      if (damage && exact) {
        recovery.logDamage = damage;
        throw new Setback();
      }
      if (exact && log.compaction && stretches.length > 0) {
        // The cleaner ran on during the replay, so what was proved before it has to hold after it too.
        recovery.tooSlow ||=
          compacted &&
          snapshotId === undefined &&
          isOverdue(startedAt, Date.now(), log.compaction.tombstoneMs);
        situation = await recovery.situation([]);
        plan = planReplay({
          ...situation,
          snapshots: situation.snapshots.filter(({ id }) => id === snapshotId),
        });
      }
      if ('fault' in plan || plan.snapshotId !== snapshotId || plan.exact !== exact) throw new Setback();
      return this.#finish(open, damage ? { ...plan, complete: false } : plan, situation, records, inferred);
    });
  }

  async #openSnapshot(
    recovery: Recovery,
    id: number | undefined,
    local: LocalDirectory,
  ): Promise<OpenShards> {
    const snapshot = id === undefined ? undefined : recovery.snapshots.get(id);
    try {
      return await openShards(this.#settings, this.#choice, snapshot, local, this.#meter);
    } catch (error) {
      if (id === undefined || !hasCode(error, 'CORRUPT')) throw error;
      recovery.ruleOut(id, error);
      throw new Setback();
    }
  }

  async #finish(
    open: OpenShards,
    plan: ReplayPlan,
    situation: Situation | undefined,
    recordsReplayed: number,
    inferred: InferredCatalog | undefined,
  ): Promise<LocalBackend> {
    const start = performance.now();
    const continued = this.#continuesLog() ? situation : undefined;
    const writer = this.#own && (await this.#writer(this.#own, open, continued, plan.complete));
    try {
      const stretches = continued ? plan.trim : [];
      const advance = this.#progress('trim', stretches);
      const recordsTrimmed =
        (await writer?.trim(stretches, !continued?.committed, this.#settings.signal, advance)) ?? 0;
      this.#ms.trim = performance.now() - start;
      const { snapshotId, exact } = plan;
      const report = { snapshotId, exact, recordsReplayed, recordsTrimmed, ms: this.#ms };
      const catalogs = inferred ? [inferred] : this.#choice.sources;
      return new LocalBackend(this.#settings, this.#choice, open, this.#meter, { writer, report, catalogs });
    } catch (error) {
      await writer?.close();
      throw error;
    }
  }

  /** Whether the backend goes on in the log that it was restored from, with each key in the same partition. */
  #continuesLog(): boolean {
    const own = this.#own;
    return (
      own?.id === this.#source?.id &&
      this.#choice.sources.every(
        ({ changelog }) => changelog?.log === own?.id && changelog?.partitions === own?.partitions,
      )
    );
  }

  async #writer(
    log: Log,
    open: OpenShards,
    continued: Situation | undefined,
    complete: boolean,
  ): Promise<ChangelogWriter> {
    const { range, keyGroups } = this.#choice;
    const offsets = new Map<number, number>();
    for (const { partition } of partitionsOf(range, log.partitions, keyGroups)) {
      // Of pieces that share a partition the first was surveyed first. What came later is in the first gap.
      const surveyed = continued?.pieces.find((piece) => piece.partition === partition)?.log;
      offsets.set(partition, (surveyed ?? (await log.bounds(partition, this.#settings.signal))).end);
    }
    return new ChangelogWriter(log, open.keyspace, {
      offsets,
      complete: complete && continued !== undefined,
      memoryBytes: Math.min(MAX_UNSENT_MEMORY_BYTES, this.#settings.memoryBytes / 8),
      spillDir: open.local.work,
    });
  }

  #progress(phase: 'replay' | 'trim', stretches: readonly Stretch[]): (offsets: number) => void {
    return this.#meter.progress(
      phase,
      stretches.reduce((sum, stretch) => sum + lengthOf(stretch), 0),
    );
  }

  async #refusal(log: Log, recovery: Recovery, fault: string): Promise<unknown> {
    const { source, signal } = this.#settings;
    const { checkpoint, sources } = this.#choice;
    if (!checkpoint || sources.length === 0)
      return new KeyGroupsError(
        'INEXACT',
        `${log.location} cannot be adopted whole: ${fault}; set bestEffort to take what is left`,
      );
    const head = await readHead(source, signal);
    if (!retains(head, checkpoint.id)) return notRetained(source, checkpoint.id, head);
    if (recovery.snapshots.size === 0)
      return (
        recovery.snapshotDamage ??
        new KeyGroupsError(
          'CORRUPT',
          `The snapshot of checkpoint ${checkpoint.id} is missing from ${source.location}; restore an earlier checkpoint`,
        )
      );
    const snapshotId = Math.max(...recovery.snapshots.keys());
    const cause = recovery.logDamage ?? recovery.snapshotDamage;
    return new KeyGroupsError(
      'INEXACT',
      `Checkpoint ${checkpoint.id} cannot be restored exactly from ${log.location}: ${fault}; restore its ` +
        `snapshot, checkpoint ${snapshotId}, and rewind the sources to that one's offsets, or set bestEffort`,
      { snapshotId, ...(cause ? { cause } : {}) },
    );
  }
}
