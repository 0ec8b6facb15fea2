// The local files of partitions that are not open here. They are kept warm, for a move or as a standby, or deleted.
import { mkdir, readdir, realpath, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { backoffMs, pause } from '../../base/waiting.js';
import { hasCode, KeyGroupsError, typed } from '../../base/errors.js';
import { findCheckpoint } from '../../format/head.js';
import { warm } from '../../index.js';
import { lockDirectory } from '../../rocksdb/lock.js';
import type { KafkaAssignment, KafkaClaim } from '../client/types.js';
import type { Settings } from './options.js';
import { announce, tolerate } from './ownership.js';
import { storedPosition } from './source-record.js';

/** How often an incoming partition looks for a newer checkpoint. */
const FOLLOW_INTERVAL_MS = 200;
/** The owner goes on writing during a long download. It is caught up with after a short one, or after so many. */
const SHORT_DOWNLOAD_MS = 500;
const MAX_DOWNLOADS = 3;

interface Upkeep {
  readonly reason: 'incoming' | 'standby' | 'unused';
  readonly controller: AbortController;
  done?: Promise<void>;
  /** For an incoming partition, also if waiting longer is of no use. */
  isWarm: boolean;
}

/** The directories `<dir>/keygroups-kafka/<topic>/<partition>`. */
export class LocalCache {
  /** Hears that a partition has become warm. */
  onWarm = (): void => {};
  readonly #settings: Settings;
  readonly #root: string;
  readonly #unlock: () => Promise<void>;
  readonly #upkeep = new Map<number, Upkeep>();
  /** The partitions that have files here. */
  readonly #local: Set<number>;

  private constructor(settings: Settings, root: string, unlock: () => Promise<void>, found: number[]) {
    this.#settings = settings;
    this.#root = root;
    this.#unlock = unlock;
    this.#local = new Set(found);
  }

  static async open(settings: Settings): Promise<LocalCache> {
    const { dir, topic } = settings;
    try {
      const path = join(dir, 'keygroups-kafka', topic);
      await mkdir(path, { recursive: true });
      const root = await realpath(path);
      const found = (await readdir(root)).filter((name) => /^(0|[1-9]\d{0,8})$/.test(name)).map(Number);
      return new LocalCache(settings, root, await lockDirectory(join(root, 'lock')), found);
    } catch (cause) {
      if (!hasCode(cause, 'BUSY')) throw typed(cause, `use the directory ${dir}`);
      const message = `Another consumer of ${topic} is using ${dir}; give each a directory of its own`;
      throw new KeyGroupsError('BUSY', message, { cause });
    }
  }

  get contents(): Pick<KafkaClaim, 'warm' | 'local'> {
    const warmed = [...this.#upkeep].filter(([, { isWarm }]) => isWarm);
    return { warm: warmed.map(([partition]) => partition), local: [...this.#local] };
  }

  /** Gives each partition that is neither assigned nor held the upkeep that it needs. */
  tend({ partitions, incoming, partitionCount }: KafkaAssignment, held: ReadonlyMap<number, unknown>): void {
    const { standby } = this.#settings;
    const standbys = new Set(standby === 'all' ? Array(partitionCount).keys() : standby);
    for (const partition of new Set([...incoming, ...standbys, ...this.#local, ...this.#upkeep.keys()])) {
      const reason = incoming.includes(partition)
        ? 'incoming'
        : standbys.has(partition)
          ? 'standby'
          : 'unused';
      if (held.has(partition) || partitions.includes(partition)) continue;
      if (this.#upkeep.get(partition)?.reason === reason) continue;
      const upkeep: Upkeep = { reason, controller: new AbortController(), isWarm: false };
      upkeep.done = this.#endUpkeep(partition).then(() =>
        reason === 'unused'
          ? this.#deleteLater(partition, upkeep.controller.signal)
          : this.#keepWarm(partition, upkeep),
      );
      this.#upkeep.set(partition, upkeep);
    }
  }

  /** Ends a partition's upkeep, and resolves to its directory. */
  async claim(partition: number): Promise<string> {
    await this.#endUpkeep(partition);
    this.#local.add(partition);
    return this.#dirOf(partition);
  }

  /** For a member that is stopping, whose downloads would only slow its last checkpoints. */
  stopTending(): void {
    for (const { controller } of this.#upkeep.values()) controller.abort();
  }

  async close(): Promise<void> {
    await Promise.all([...this.#upkeep.keys()].map((partition) => this.#endUpkeep(partition)));
    await this.#unlock();
  }

  async #endUpkeep(partition: number): Promise<void> {
    const upkeep = this.#upkeep.get(partition);
    this.#upkeep.delete(partition);
    upkeep?.controller.abort();
    await upkeep?.done;
  }

  /** Follows the partition's latest checkpoint, until the upkeep ends. */
  async #keepWarm(partition: number, upkeep: Upkeep): Promise<void> {
    const settings = this.#settings;
    const { topic, stores, shards, warmTimeoutMs, checkpointIntervalMs } = settings;
    const { signal } = upkeep.controller;
    const isIncoming = upkeep.reason === 'incoming';
    const dir = this.#dirOf(partition);
    const task = { doing: isIncoming ? `warm ${topic}-${partition}` : 'keep a standby warm', where: dir };
    const setWarm = (): void => {
      upkeep.isWarm = true;
      this.onWarm();
    };
    const giveUp = (): void => {
      if (signal.aborted || upkeep.isWarm) return;
      const message = `${topic}-${partition} is not warm after warmTimeoutMs, ${warmTimeoutMs} ms, and moves here all the same; check the store and the disk, or raise the limit`;
      if (warmTimeoutMs > 0) tolerate(task, new KeyGroupsError('UNAVAILABLE', message));
      setWarm();
    };
    if (isIncoming) void pause(warmTimeoutMs, signal).then(giveUp);

    let [warmId, downloads, failures] = [-1, 0, 0];
    while (!signal.aborted) {
      const startedAt = performance.now();
      try {
        const store = await stores.find(partition, signal);
        const { checkpoint: from } = await findCheckpoint(store, undefined, signal);
        if (from && from.id !== warmId) {
          await warm({ store, dir, from, shards, signal });
          warmId = from.id;
          this.#local.add(partition);
          announce({ settings, partition }, 'warmed', storedPosition(from, topic, partition)?.offset);
        }
        failures = 0;
        const isShort = performance.now() - startedAt < SHORT_DOWNLOAD_MS;
        if (!upkeep.isWarm && !isShort && ++downloads < MAX_DOWNLOADS) continue;
        setWarm();
      } catch (error) {
        if (signal.aborted) return;
        tolerate(task, error);
        failures++;
        // Waiting will not cure any other failure. The restore gets past it, or stops this member and says why.
        if (isIncoming && !hasCode(error, 'UNAVAILABLE', 'NOT_FOUND')) setWarm();
      }
      const followMs = failures > 0 ? backoffMs(failures) : FOLLOW_INTERVAL_MS;
      await pause(isIncoming ? followMs : checkpointIntervalMs, signal);
    }
  }

  async #deleteLater(partition: number, signal: AbortSignal): Promise<void> {
    const dir = this.#dirOf(partition);
    await pause(this.#settings.keepLocalMs, signal);
    if (signal.aborted) return;
    this.#local.delete(partition);
    await rm(dir, { recursive: true, force: true }).catch((error: unknown) => {
      tolerate({ doing: 'delete the files of a partition that moved away', where: dir }, error);
    });
  }

  #dirOf(partition: number): string {
    return join(this.#root, String(partition));
  }
}
