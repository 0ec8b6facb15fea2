import { deepStrictEqual as equal, rejects } from 'node:assert';
import { join } from 'node:path';
import { rm } from 'node:fs/promises';
import { setTimeout } from 'node:timers/promises';
import { assign, type Assignment, type Backend, fileChangelog, rangesOf, subtaskOf } from 'keygroups';
import { parseCheckpoint } from '../../../src/format/checkpoint.js';
import { EAGER_REBUILDS, HeldArrival } from '../../support/background.js';
import { Cluster, type ClusterOptions } from '../../support/cluster.js';
import { afterOutage, StoreOutage } from '../../support/outage.js';
import { scratchDir } from '../../support/scratch-dir.js';
import type { History, Layout, Step } from './histories.js';
import { Mirror, type StepOf } from './mirror.js';
import { keyAt, Model } from './model.js';

export const PATHS = [
  'flush',
  'compaction',
  'point clip',
  'background clip',
  'range clip',
  'merge',
  'extra shard',
  'expiry',
  'rebuild',
  'step during a rebuild',
  'pieces joined',
  'cut before arrival',
  'blocking read',
  'call made again',
  'arrival',
  'scattered ranges',
  'rescale in place',
  'prepared rescale',
  'lazy gain',
  'rescale given up',
  'rescale tried again',
] as const;
export type Path = (typeof PATHS)[number];

const INJECTED = new Error('injected');

/** Runs a history against the model, and resolves to the engine's paths that it took. */
export async function replay(
  keyGroups: number,
  { layout, steps, logPartitions }: History,
): Promise<Set<Path>> {
  const root = scratchDir();
  const run = new Run(root, keyGroups, logPartitions);
  try {
    await run.restart(layout);
    for (const step of steps) await run.step(step);
    run.mirror.verify(true);
    run.noteWorkDone();
    return run.paths;
  } finally {
    await run.cluster.close();
    await rm(root, { recursive: true, force: true });
  }
}

class Run {
  readonly cluster: Cluster;
  readonly mirror: Mirror;
  readonly paths = new Set<Path>();
  readonly #outage: StoreOutage;
  #arrival = new HeldArrival();
  #committed = new Model();
  #restoredTableBytes = new Map<Backend, number>();
  readonly #keyGroups: number;
  readonly #hasChangelog: boolean;
  /** Of the backends in this life. */
  #options: ClusterOptions = {};

  constructor(root: string, keyGroups: number, partitions: number | undefined) {
    const changelog = partitions ? fileChangelog(join(root, 'log'), { partitions }) : undefined;
    this.#keyGroups = keyGroups;
    this.#hasChangelog = changelog !== undefined;
    this.cluster = new Cluster(root, { keyGroups, changelog, now: () => this.mirror.now });
    this.mirror = new Mirror(this.cluster);
    this.#outage = new StoreOutage(this.cluster.store);
  }

  async step(step: Step): Promise<void> {
    const { cluster, mirror } = this;
    switch (step.do) {
      case 'read':
        return mirror.read(step);
      case 'scan':
        return mirror.scan(cluster.ownerOf(keyAt(step.key)), step, step.meanwhile);
      case 'prefetch':
        return this.#withSoundStore(() => mirror.prefetch(step));
      case 'fire':
        return mirror.fire(
          cluster.ownerOf(keyAt(step.key)),
          step.name,
          step.time,
          step.limit,
          step.meanwhile,
        );
      case 'tick':
        mirror.now += step.ms;
        return;
      case 'ready':
        return this.#withSoundStore(() => mirror.ready(step));
      case 'idle':
      case 'compact':
      case 'arrive':
        return mirror.scanAround(cluster.ownerOf(keyAt(step.key)), step, () =>
          this.#replaceEngines(step.do, step.meanwhile),
        );
      case 'repeat':
        while (!this.paths.has(step.until)) {
          for (const inner of step.steps) await this.step(inner);
        }
        return;
      case 'checkpoint': {
        this.#committed = mirror.model.copy();
        this.#note(
          'cut before arrival',
          cluster.backends.some((backend) => backend.stats().shardsRemote > 0),
        );
        const uploading = cluster.checkpoint({ light: this.#hasChangelog && step.light });
        await this.#withSoundStore(async () => step.meanwhile.forEach((write) => mirror.write(write)));
        const tables = parseCheckpoint(await uploading).handles.flatMap(({ shards }) =>
          shards.flatMap(({ tables }) => tables),
        );
        return this.#note(
          'compaction',
          tables.some(({ level }) => level > 0),
        );
      }
      case 'rescale':
        return this.#withSoundStore(() =>
          mirror.scanAround(cluster.ownerOf(keyAt(step.key)), step, () => this.#rescale(step)),
        );
      case 'restart':
        await this.restart(step.layout);
        return step.verify ? mirror.verify(false) : undefined;
      default:
        return mirror.write(step);
    }
  }

  async restart({ parallelism, stripes, lazy, rebuilds, ...options }: Layout): Promise<void> {
    this.noteWorkDone();
    this.#arrival = new HeldArrival();
    this.#options = {
      ...options,
      ...(lazy && { ...this.#arrival.options, store: this.#outage.path }),
      ...(rebuilds && EAGER_REBUILDS),
    };
    const assignment = stripes
      ? this.#striped(stripes.map((owner) => owner % parallelism))
      : assign({ parallelism, keyGroups: this.#keyGroups });
    const backends = await this.cluster.restart(parallelism, this.#options, assignment);
    this.mirror.model = this.#committed.copy();
    this.mirror.outage = lazy ? this.#outage : undefined;
    this.#restoredTableBytes = new Map(backends.map((backend) => [backend, backend.stats().tableBytes]));
    for (const { plan, keysMerged } of backends.map((backend) => backend.restored)) {
      this.#note('merge', keysMerged > 0);
      this.#note('range clip', plan.clip === 'range' && plan.shards.some(({ clip }) => clip.length > 0));
      this.#note('extra shard', options.shards === 1 && plan.shards.length > 1);
    }
  }

  noteWorkDone(): void {
    this.#note('call made again', this.#outage.failures > 0);
    for (const backend of this.cluster.backends) {
      const { tableBytes, keysExpired, rebuilds, shards, shardsRemote, blockingReads } = backend.stats();
      this.#note('scattered ranges', backend.ranges.length > 1);
      const { plan, keysClipped, lazy } = backend.restored;
      const onlyInBackground =
        plan.strategy === 'auto' && plan.shards.every(({ merge }) => merge.length === 0);
      this.#note('flush', tableBytes > this.#restoredTableBytes.get(backend)!);
      this.#note('rebuild', rebuilds > 0);
      this.#note('pieces joined', shards < plan.shards.length);
      this.#note('blocking read', blockingReads > 0);
      this.#note('arrival', lazy && shardsRemote === 0);
      this.#note('expiry', keysExpired > 0);
      this.#note(onlyInBackground ? 'background clip' : 'point clip', keysClipped > 0);
    }
  }

  async #rescale({ stripes, light, afterPrepare, fault, meanwhile }: StepOf<'rescale'>): Promise<void> {
    const { cluster, mirror } = this;
    this.noteWorkDone();
    const [before, next] = [cluster.assignment!, this.#striped(stripes)];
    while (cluster.backends.length <= Math.max(...stripes)) await cluster.add([], this.#options);
    const { backends } = cluster;
    if (afterPrepare) {
      await Promise.all(backends.map((backend, at) => backend.prepare({ range: rangesOf(at, next) })));
      for (const write of afterPrepare) mirror.write(write);
    }

    if (fault !== 'no checkpoint') this.#committed = mirror.model.copy();
    const from =
      fault === 'no checkpoint'
        ? Promise.reject(INJECTED)
        : cluster.checkpoint({ light: this.#hasChangelog && light });
    const move = async (backend: Backend, at: number): Promise<void> => {
      const options = { range: rangesOf(at, next), from };
      if (fault === 'no checkpoint') return rejects(backend.rescale(options), INJECTED);
      const abort = new AbortController();
      const onProgress = ({ phase }: { phase: string }): void => {
        if (fault === 'abort' && phase === (at % 2 ? 'fetch' : 'open')) abort.abort(INJECTED);
      };
      const report = await backend
        .rescale({ ...options, signal: abort.signal, onProgress })
        .catch((error) => {
          equal([error, backend.ranges], [INJECTED, rangesOf(at, before)]);
          this.#note('rescale tried again', true);
          return backend.rescale(options);
        });
      this.#note(afterPrepare ? 'prepared rescale' : 'rescale in place', report.plan.shards.length > 0);
      this.#note('lazy gain', report.lazy);
    };
    const moves = Promise.all(backends.map(move));
    moves.catch(() => {});
    mirror.isMoving = (key) => subtaskOf(key, before) !== subtaskOf(key, next);
    for (const [index, write] of meanwhile.entries()) {
      mirror.write(write);
      await setTimeout(5 * index);
    }
    await moves;
    mirror.isMoving = undefined;
    if (fault === 'no checkpoint') this.#note('rescale given up', true);
    else cluster.assignment = next;
  }

  #striped(stripes: number[]): Assignment {
    const length = this.#keyGroups;
    return Array.from({ length }, (_, group) => stripes[Math.floor((group * stripes.length) / length)]!);
  }

  /** The pauses spread the steps over the work, so that they land on both sides of a swap. */
  async #replaceEngines(how: 'idle' | 'compact' | 'arrive', meanwhile: Step[]): Promise<void> {
    const backends = [...this.cluster.backends];
    this.mirror.outage = undefined;
    this.#arrival.release();
    const replaced = Promise.all(
      backends.map((backend) => afterOutage(() => backend[how === 'arrive' ? 'ready' : how]())),
    );
    let done = false;
    void replaced.finally(() => (done = true)).catch(() => {});
    const isRebuilding = (): boolean => backends.some((backend) => backend.stats().rebuilding);
    for (const [index, step] of meanwhile.entries()) {
      await setTimeout(index * index);
      while (how !== 'arrive' && !isRebuilding() && !done) await setTimeout(1);
      this.#note('step during a rebuild', isRebuilding());
      await this.step(step);
      this.#arrival.release(); // It may have gained remote shards.
    }
    await replaced;
  }

  /** For steps that use the store in the background, while they write. */
  async #withSoundStore(step: () => Promise<void>): Promise<void> {
    const { outage } = this.mirror;
    this.mirror.outage = undefined;
    await step();
    this.mirror.outage = outage;
  }

  #note(path: Path, taken: boolean): void {
    if (taken) this.paths.add(path);
  }
}
