// In a schedule, real jobs and backends take random steps over a failing network, which then heals. A
// history is several schedules on one store. Its seed fixes the choices, but RocksDB's threads and the
// local disk can still reorder calls, so a failure carries the trace of its schedule.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { inspect } from 'node:util';
import {
  type Assignment,
  type Backend,
  type Checkpoint,
  type Handle,
  type Job,
  KeyGroupsError,
  openJob,
  rangesOf,
  type SnapshotOptions,
} from 'keygroups';
import { Fleet, valueOf } from './fleet.js';
import { type Counts, Journal } from './journal.js';
import { MirroredObjects } from './mirrored-objects.js';
import { type Link, Network } from './network.js';
import { Oracle } from './oracle.js';
import { type Barrier, KEY_GROUPS, type Pipeline } from './pipeline.js';
import { Random } from './random.js';
import { type Variant, variantOf } from './variant.js';

const STEPS = 20;
const ABORTED = new Error('aborted by the schedule');
/** What a race may cause. */
const RACES = ['FENCED', 'SUPERSEDED', 'CLOSED'];
/** The tasks that read a checkpoint's files. */
const RESTORES = /^(takeOver|prepare|rescale)$/;

const isOutage = (error: unknown): boolean =>
  error instanceof KeyGroupsError && error.message.includes('ELOOP');

/** A job, perhaps a zombie, and backends that it drives, which may have outlived another job. */
interface Runtime {
  readonly job: Job;
  readonly link: Link;
  pipeline: Pipeline;
  /** The job's whole sets of handles, committed or not. */
  readonly snapshots: Handle[][];
}

export class History {
  readonly #seed: number;
  readonly #random: Random;
  readonly #variant: Variant;
  readonly #journal: Journal;
  readonly #oracle: Oracle;
  readonly #network: Network;
  readonly #fleet: Fleet;
  readonly #jobs: Job[] = [];
  readonly #aborts: AbortController[] = [];
  #runtimes: Runtime[] = [];
  /** In this schedule. Opening databases is most of what a schedule costs. */
  #restoresLeft = 0;
  #rescalesLeft = 0;

  constructor(seed: number, root: string, canMount: boolean, counts: Counts) {
    const random = (this.#random = new Random(seed));
    this.#seed = seed;
    this.#variant = variantOf(seed, random);
    this.#journal = new Journal(counts);
    this.#oracle = new Oracle(this.#variant.lazy ? new MirroredObjects(join(root, 'store')) : new Map());
    this.#fleet = new Fleet(root, canMount, this.#variant, random, this.#journal, this.#oracle);
    this.#network = new Network(this.#oracle.objects, random, 0, {
      fault: (fault, call) => this.#journal.note(fault, call),
      changed: () => this.#check(),
    });
  }

  /** Resolves to the account of the first violation, if there was one. */
  async run(schedules: number): Promise<string | undefined> {
    const journal = this.#journal;
    try {
      const link = this.#network.link();
      const job = await this.#openJob(link);
      this.#runtimes = [{ job, link, pipeline: await this.#restore(link), snapshots: [] }];
      for (let left = schedules; left > 0 && journal.clean; left--) await this.#schedule(left === 1);
    } catch (error) {
      journal.violations.push(error);
    }
    await this.#network.heal();
    await Promise.all([this.#fleet.closeAll(), ...this.#jobs.map((job) => job.close())]);
    return journal.clean ? undefined : this.account(inspect(journal.violations[0]));
  }

  account(what: string): string {
    return [`Seed ${this.#seed}, ${JSON.stringify(this.#variant)}: ${what}`, ...this.#journal.trace].join(
      '\n',
    );
  }

  async #schedule(last: boolean): Promise<void> {
    this.#journal.trace.length = 0;
    this.#journal.note('schedules');
    this.#restoresLeft = this.#random.percent(30) ? 1 : 0;
    this.#rescalesLeft = this.#variant.rescales ? 2 : 0;
    this.#network.faultPercent = this.#random.pick([8, 16, 32])!;
    for (let step = 0; step < STEPS && this.#journal.clean; step++) {
      this.#step();
      await this.#network.settle();
    }
    this.#fleet.disk.makeRoom();
    await this.#network.heal();
    if (this.#journal.clean) await this.#recover(last || this.#random.percent(30));
  }

  #step(): void {
    const random = this.#random;
    const alive = this.#runtimes.filter(({ link, pipeline }) => !link.cut && !pipeline.closed);
    const runtime = random.pick(random.percent(70) ? alive.slice(-2) : alive);
    if (runtime && this.#variant.localFaults && random.percent(this.#fleet.disk.full ? 20 : 5))
      return this.#fleet.harm(runtime.pipeline);
    const { lazy, rebuilds, losesObjects } = this.#variant;
    const lost = losesObjects && random.percent(3) && random.pick(this.#oracle.liveData);
    if (lost) return this.#fleet.lose(lost);
    if (runtime?.pipeline.remote && random.percent(25)) this.#readDuringOutage(runtime.pipeline);
    if (runtime && (lazy || rebuilds) && random.percent(rebuilds ? 12 : 4)) this.#chore(runtime.pipeline);
    const roll = random.below(100);
    if (roll < 18) this.#network.releaseOne();
    else if (roll < 22 || !runtime) this.#takeOver(runtime);
    else if (runtime.pipeline.next && roll < 89) this.#meanwhile(runtime);
    else if (this.#rescalesLeft > 0 && roll < 30) this.#rescale(runtime);
    else if (this.#rescalesLeft > 0 && roll < 33) this.#prepare(runtime.pipeline);
    else if (roll < 36) this.#checkpoint(runtime);
    else if (roll < 66) this.#snapshot(runtime);
    else if (roll < 89) this.#commit(runtime);
    else if (roll < 95) this.#start('collect', [runtime.link], undefined, () => runtime.job.collect());
    else if (roll < 98) random.pick(this.#aborts)?.abort(ABORTED);
    else if (this.#restoresLeft > 0) this.#crash(runtime);
  }

  /** A read that the store fails can be made again, and is then right. */
  #readDuringOutage(pipeline: Pipeline): void {
    const read = (): void => (this.#random.percent(50) ? pipeline.read() : pipeline.check('in an outage'));
    try {
      (this.#oracle.objects as MirroredObjects).duringOutage(read);
    } catch (error) {
      if (isOutage(error)) this.#journal.note('lazyReadFailed');
      else this.#judge('read', pipeline, error);
    }
    try {
      pipeline.read();
      pipeline.check('after an outage');
    } catch (error) {
      this.#judge('read', pipeline, error);
    }
  }

  /** Starts background work, and the next steps land on both sides of its swap. */
  #chore(pipeline: Pipeline): void {
    const what = this.#random.pick(
      this.#variant.rebuilds ? (['compact', 'idle'] as const) : (['ready'] as const),
    )!;
    this.#journal.trace.push(what);
    pipeline.arrival.release();
    for (const backend of pipeline.backends) {
      const done = backend[what]().then(() => this.#journal.note(what));
      pipeline.chores.push(done.catch((error) => this.#judge(what, pipeline, error)));
    }
  }

  /** Writes, makes the barrier of a new id, and gives the options for it. */
  #barrier(pipeline: Pipeline): { barrier: Barrier } & Omit<SnapshotOptions, 'checkpointId'> {
    if (pipeline.overtaken) pipeline.arrival.release(); // Its snapshot has to upload those files again.
    if (this.#random.percent(75)) this.#write(pipeline, this.#variant.bigWrites && this.#random.percent(40));
    const barrier = pipeline.barrier();
    const controller = new AbortController();
    this.#aborts.splice(0, this.#aborts.length - 1);
    this.#aborts.push(controller);
    const light = this.#variant.logPartitions > 0 && this.#random.percent(60);
    return { barrier, offsets: { source: String(barrier.offset) }, signal: controller.signal, light };
  }

  /** A careless runtime goes on to its checkpoint after a write has failed. */
  #write(pipeline: Pipeline, big: boolean): void {
    try {
      pipeline.write(this.#random, big);
    } catch (error) {
      this.#judge('write', pipeline, error);
    }
  }

  #checkpoint({ job, link, pipeline }: Runtime): void {
    this.#start('checkpoint', [link, pipeline.link], pipeline, () => this.#checkpointNow(job, pipeline));
  }

  /** `atBarrier` runs in the turn of the cut. */
  async #checkpointNow(
    job: Job,
    pipeline: Pipeline,
    atBarrier?: (committed: Promise<Checkpoint>) => void,
  ): Promise<void> {
    const { barrier, ...options } = this.#barrier(pipeline);
    let wasFenced = false;
    this.#journal.trace.push(`  of ${String(pipeline)}`);
    const committed = pipeline.checkpoint(job, options, (id) => {
      this.#fleet.barriers.set(id, barrier);
      wasFenced = this.#oracle.isFenced(id);
    });
    atBarrier?.(committed);
    this.#write(pipeline, false); // After the cut, so in no way part of it.
    this.#acknowledge(await committed, wasFenced);
  }

  /** For key groups that may or may not be the next to come. */
  #prepare(pipeline: Pipeline): void {
    const next = this.#fleet.scattered(pipeline.dirs.length);
    for (const [at, backend] of pipeline.backends.entries()) {
      this.#start('prepare', [pipeline.link], pipeline, async () => {
        await backend.prepare({ range: rangesOf(at, next) });
        this.#journal.note('prepared');
      });
    }
  }

  #rescale({ job, link, pipeline }: Runtime): void {
    const next = this.#fleet.scattered(pipeline.dirs.length);
    this.#rescalesLeft--;
    this.#start(`rescale to ${next.join('')}`, [link, pipeline.link], pipeline, async () => {
      let moved: Promise<void> | undefined;
      const atBarrier = (from: Promise<Checkpoint>): void => {
        // A careless runtime writes to groups that it is about to lose, and then must not be let to lose them.
        if (this.#random.percent(10)) this.#write(pipeline, false);
        moved = this.#move(pipeline, next, from);
      };
      await this.#checkpointNow(job, pipeline, atBarrier).catch((error) =>
        this.#judge('checkpoint', pipeline, error),
      );
      await moved;
    });
  }

  /** A backend that fails tries again. If some have moved and others cannot, they are all closed. */
  async #move(pipeline: Pipeline, next: Assignment, from: Promise<Checkpoint>): Promise<void> {
    const noteSource = (checkpoint: Checkpoint): Checkpoint => {
      pipeline.rescaledFrom ??= checkpoint.id;
      pipeline.gainedFrom = checkpoint.id;
      if (this.#variant.lazy && this.#oracle.lostOf(checkpoint).length > 0)
        pipeline.harmed = pipeline.overtaken = true;
      this.#check();
      return checkpoint;
    };
    const source = from.then(noteSource);
    const move = async (backend: Backend, at: number): Promise<boolean> => {
      for (let attempt = 0; attempt < 3; attempt++) {
        const controller = new AbortController();
        this.#aborts.push(controller);
        try {
          const report = await backend.rescale({
            range: rangesOf(at, next),
            from: source,
            signal: controller.signal,
          });
          if (report.lazy) this.#journal.note('gainedLazily');
          if (report.changelog?.recordsReplayed) this.#journal.note('gainedByReplay');
          if (attempt > 0) this.#journal.note('rescaledAtLaterTry');
          return true;
        } catch (error) {
          this.#judge('rescale', pipeline, error);
        }
      }
      return false;
    };
    pipeline.next = next;
    const moved = await Promise.all(pipeline.backends.map(move));
    if (moved.includes(true) && moved.includes(false)) {
      this.#journal.note('rescaledInPart');
      return this.#fleet.close(pipeline);
    }
    pipeline.next = undefined;
    if (moved[0]) pipeline.assignment = next;
    this.#journal.note(moved[0] ? 'rescaled' : 'rescaleFailed');
    if (!pipeline.closed && !pipeline.remote) pipeline.check('after a rescale');
  }

  /** While a rescale waits, the keys that stay are written, and earlier snapshots may be committed. */
  #meanwhile(runtime: Runtime): void {
    this.#write(runtime.pipeline, false);
    this.#journal.note('wroteDuringRescale');
    if (this.#random.percent(30)) this.#commit(runtime);
    else this.#network.releaseOne();
  }

  #snapshot(runtime: Runtime): void {
    const { job, pipeline } = runtime;
    const checkpointId = job.nextCheckpointId();
    const { barrier, ...options } = this.#barrier(pipeline);
    this.#fleet.barriers.set(checkpointId, barrier);
    pipeline.willSnapshot(checkpointId);
    if (pipeline.uploading++ > 0) this.#journal.note('overlappingSnapshot');
    this.#start(`snapshot ${checkpointId}`, [pipeline.link], pipeline, async () => {
      const results = await Promise.allSettled(
        pipeline.backends.map(async (backend) => backend.snapshot({ checkpointId, ...options })),
      );
      pipeline.uploading--;
      runtime.snapshots.push(results.map(valueOf));
    });
  }

  #commit({ job, link, snapshots, pipeline }: Runtime): void {
    // Mostly the oldest that is waiting. Else any: out of order, or a retry.
    const handles = this.#random.percent(60) ? snapshots.shift() : this.#random.pick(snapshots);
    if (!handles) return;
    const id = handles[0]!.checkpointId;
    const confirms = this.#random.percent(50);
    const wasFenced = this.#oracle.isFenced(id);
    this.#start(`commit ${id}`, [link], this.#fleet.barriers.get(id)!.of, async () => {
      this.#acknowledge(await job.commit(handles), wasFenced);
      if (confirms) for (const backend of pipeline.backends) backend.confirm(id);
    });
  }

  #acknowledge({ id, handles, snapshotId }: Checkpoint, wasFenced: boolean): void {
    if (this.#oracle.acknowledged.has(id)) return this.#journal.note('commitRepeated', id);
    assert(!wasFenced, `a fenced job was told that it committed ${id}`);
    this.#oracle.acknowledged.set(id, snapshotId !== undefined);
    this.#journal.note('committed', id);
    if (snapshotId !== undefined) this.#journal.note('committedLight');
    if (this.#fleet.barriers.get(id)!.of?.harmed) this.#journal.note('committedHarmed');
    if (handles.length > 1) this.#journal.note('committedSeveralHandles');
    if (JSON.stringify(handles).includes('.sst')) this.#journal.note('committedTables');
    this.#check();
  }

  /** A new job, which leaves any earlier one running as a zombie. */
  #takeOver(earlier: Runtime | undefined): void {
    const restores = !earlier || (this.#restoresLeft > 0 && this.#random.percent(70));
    if (restores && this.#restoresLeft === 0) return this.#network.releaseOne();
    const link = this.#network.link();
    if (restores) this.#restoresLeft--;
    const pipeline = restores ? this.#fleet.plan(link) : earlier.pipeline;
    this.#start('takeOver', [link], pipeline, async () => {
      try {
        const job = await this.#openJob(link);
        if (restores) await this.#fleet.restore(pipeline);
        this.#runtimes.push({ job, link, pipeline, snapshots: [] });
      } catch (error) {
        if (!restores) throw error;
        this.#restoresLeft++;
        await this.#fleet.close(pipeline);
        throw error;
      }
    });
  }

  #crash({ link, pipeline }: Runtime): void {
    link.cut = pipeline.link.cut = true;
    this.#start('crash', [pipeline.link], undefined, () => this.#fleet.close(pipeline));
  }

  async #openJob({ store }: Link): Promise<Job> {
    const job = await openJob({ store, keyGroups: KEY_GROUPS, retain: this.#variant.retain });
    this.#jobs.push(job);
    return job;
  }

  #restore(link: Link): Promise<Pipeline> {
    return this.#fleet.restore(this.#fleet.plan(this.#network.link()), link);
  }

  /** With the faults over, only harmed or overtaken backends may fail: the others checkpoint at the first try. */
  async #recover(restores: boolean): Promise<void> {
    const fleet = this.#fleet;
    this.#journal.trace.push('recover');
    const link = this.#network.link();
    const job = await this.#openJob(link);
    if (this.#variant.losesObjects) await this.#findLosses(job);
    await fleet.audit(link);
    for (const doubtful of fleet.open.filter(
      ({ harmed, overtaken, link }) => (harmed || overtaken) && !link.cut,
    )) {
      await this.#checkpointNow(job, doubtful).catch((error) =>
        this.#judge('last checkpoint', doubtful, error),
      );
      await fleet.close(doubtful);
      await fleet.audit(link);
    }
    const survivors = fleet.open.filter(({ link, overtaken }) => !link.cut && !overtaken);
    const pipeline = this.#random.pick(survivors) ?? (await this.#restore(link));
    await this.#checkpointNow(job, pipeline);
    await job.collect();
    assert.deepEqual(this.#oracle.lostOf((await job.latest())!), [], 'a lost object was not uploaded again');
    pipeline.check('after the schedule');
    this.#oracle.checkNoGarbage();

    // One job goes on with two sets of backends, so that either's commits expire what the other builds on.
    const rival = survivors.findLast((other) => other !== pipeline);
    const kept = restores ? [this.#random.percent(50) ? pipeline : rival] : [pipeline, rival];
    for (const other of fleet.open) if (!kept.includes(other)) await fleet.close(other);
    if (restores) await this.#restore(link);
    await Promise.all(this.#jobs.splice(0, this.#jobs.length - 1).map((earlier) => earlier.close()));
    const snapshots: Handle[][] = [];
    this.#runtimes = fleet.open.map((open) => ({ job, link, pipeline: open, snapshots }));
  }

  async #findLosses(job: Job): Promise<void> {
    const { missing = [] } = await job.collect();
    const lost = new Set(this.#oracle.retained.flatMap((id) => this.#oracle.lostOf({ id })));
    assert.deepEqual(new Set(missing), lost, 'the collection did not report what was lost');
    if (lost.size > 0) this.#journal.note('lossReported');
  }

  /** `on` is the pipeline whose local faults can make the task fail. */
  #start(what: string, links: readonly Link[], on: Pipeline | undefined, task: () => Promise<unknown>): void {
    this.#journal.trace.push(what);
    this.#network.track(
      links,
      task().then(
        () => {},
        (error) => this.#judge(what, on, error),
      ),
    );
  }

  /** A failure needs a cause: a race, an injected fault, or harm to the backend's own disk. */
  #judge(what: string, on: Pipeline | undefined, error: unknown): void {
    const { code = '', message = '' } = error instanceof KeyGroupsError ? error : {};
    if (error === ABORTED) this.#journal.note('aborted', what);
    else if (RACES.includes(code) || (code === 'UNAVAILABLE' && message.includes('injected')))
      this.#journal.note(code, what);
    else if (isOutage(error)) this.#journal.note('failedInOutage', what);
    else if (
      code === 'CORRUPT' &&
      RESTORES.test(what) &&
      [...this.#oracle.lost].some((name) => message.includes(name))
    )
      this.#journal.note('restoreMetLoss', message);
    else if (code === 'INEXACT' && what === 'rescale' && this.#oracle.lost.size > 0)
      this.#journal.note('restoreMetLoss', message);
    else if (code === 'INVALID' && what === 'rescale' && message.includes('cannot give it up'))
      this.#journal.note('lateWriteRefused');
    else if (code === 'INVALID' && on?.overtaken && message.includes('were gained from'))
      this.#journal.note('outdatedGainRefused', what);
    // A job's own commits keep the files that it is still fetching.
    else if (code === 'NOT_FOUND' && (RESTORES.test(what) || what.startsWith('commit') || on?.overtaken))
      this.#journal.note(code, what);
    else if (on?.harmed && (code === 'UNAVAILABLE' || code === 'CORRUPT'))
      this.#journal.note('failedLocally', `${what}: ${message}`);
    else this.#journal.violations.push(error);
  }

  #check(): void {
    try {
      this.#oracle.check();
      this.#fleet.noteRetained(this.#oracle.retained);
    } catch (error) {
      this.#journal.violations.push(error);
    }
  }
}
