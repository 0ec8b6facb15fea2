import { mkdir, readdir, realpath, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { pause } from '../../base/backoff.js';
import { hasCode, KeyGroupsError, typed } from '../../base/errors.js';
import { findCheckpoint } from '../../format/head.js';
import { warm } from '../../index.js';
import { lockDirectory } from '../../rocksdb/lock.js';
import type { KafkaAssignment } from '../client/types.js';
import type { Settings } from './options.js';
import { announce, tolerate } from './ownership.js';
import { storedPosition } from './source-record.js';

interface Upkeep {
  readonly controller: AbortController;
  readonly done: Promise<void>;
}

/**
 * The directories `<dir>/keygroups-kafka/<topic>/<partition>`. One whose partition is not assigned here is
 * either kept warm or, after a while, deleted.
 */
export class LocalCache {
  readonly #settings: Settings;
  readonly #root: string;
  readonly #unlock: () => Promise<void>;
  readonly #upkeep = new Map<number, Upkeep>();
  /** Partitions that may have files here and have no upkeep. */
  #untended: readonly number[];

  private constructor(settings: Settings, root: string, unlock: () => Promise<void>, found: number[]) {
    this.#settings = settings;
    this.#root = root;
    this.#unlock = unlock;
    this.#untended = found;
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

  /** Starts the upkeep of every partition outside a new assignment. */
  tendOthers({ partitions, partitionCount }: KafkaAssignment): void {
    const { standby } = this.#settings;
    const warmed = new Set(standby === 'all' ? Array(partitionCount).keys() : standby);
    for (const partition of [...warmed, ...this.#untended]) {
      if (partitions.includes(partition) || this.#upkeep.has(partition)) continue;
      const controller = new AbortController();
      const done = warmed.has(partition)
        ? this.#keepWarm(partition, controller.signal)
        : this.#deleteLater(partition, controller.signal);
      this.#upkeep.set(partition, { controller, done });
    }
    this.#untended = partitions;
  }

  /** Ends a partition's upkeep, and resolves to its directory. */
  async claim(partition: number): Promise<string> {
    const upkeep = this.#upkeep.get(partition);
    this.#upkeep.delete(partition);
    upkeep?.controller.abort();
    await upkeep?.done;
    return this.#dirOf(partition);
  }

  async close(): Promise<void> {
    await Promise.all([...this.#upkeep.keys()].map((partition) => this.claim(partition)));
    await this.#unlock();
  }

  async #keepWarm(partition: number, signal: AbortSignal): Promise<void> {
    const settings = this.#settings;
    const dir = this.#dirOf(partition);
    let warmId: number | undefined;
    while (!signal.aborted) {
      try {
        const store = await settings.stores.find(partition, signal);
        const { checkpoint: from } = await findCheckpoint(store, undefined, signal);
        if (from && from.id !== warmId) {
          await warm({ store, dir, from, shards: settings.shards, signal });
          warmId = from.id;
          announce(
            { settings, partition },
            'warmed',
            storedPosition(from, settings.topic, partition)?.offset,
          );
        }
      } catch (error) {
        if (!signal.aborted) tolerate({ doing: 'keep a standby warm', where: dir }, error);
      }
      await pause(settings.checkpointIntervalMs, signal);
    }
  }

  async #deleteLater(partition: number, signal: AbortSignal): Promise<void> {
    const dir = this.#dirOf(partition);
    await pause(this.#settings.keepLocalMs, signal);
    if (signal.aborted) return;
    await rm(dir, { recursive: true, force: true }).catch((error: unknown) => {
      tolerate({ doing: 'delete the files of a partition that moved away', where: dir }, error);
    });
  }

  #dirOf(partition: number): string {
    return join(this.#root, String(partition));
  }
}
