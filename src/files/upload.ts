import { existsSync } from 'node:fs';
import { crc32 } from '@node-rs/crc32';
import pLimit from 'p-limit';
import { untilAborted } from '../base/abort.js';
import type { TaskGroup } from '../base/task-group.js';
import { contentOf, MAX_COMPRESSED_PART_BYTES, type StoredPart, sumOfSizes } from '../format/handle.js';
import type { Liveness } from '../format/liveness.js';
import { idInName, newDataName } from '../format/objects.js';
import { isBuiltIn, type ObjectStore } from '../store/object-store.js';
import type { FileCache } from './cache.js';
import {
  compress,
  checkTable,
  damaged,
  fillFromLocal,
  holdsPart,
  readLocal,
  withChunk,
  writesInLog,
} from './local-files.js';
import { localDamage, type LocalFile, writesIn } from './cut.js';

const CONCURRENT_UPLOADS = 16;
const MAX_LOG_PARTS = 8;
/** What one snapshot compresses at most. It bounds the memory, and the time, that a large one spends on it. */
const COMPRESSION_BUDGET_BYTES = 32 * 2 ** 20;
/** Two snapshots upload at once, and a log's parts are joined now and then. Older copies are dead. */
const MAX_COPIES = 4;

/** For each part that this thread uploaded, the id that its store had then. */
const uploadedTo = new WeakMap<StoredPart, string | null>();

/** Uploads what the store lacks of one snapshot's files. */
export class Upload {
  bytes = 0;
  #compressionLeft = COMPRESSION_BUDGET_BYTES;
  readonly #limit = pLimit(CONCURRENT_UPLOADS);
  readonly #store: ObjectStore;
  readonly #cache: FileCache;
  readonly #checkpointId: number;
  readonly #liveness: Liveness | undefined;
  readonly #group: TaskGroup;

  /** `liveness` is under a head that was read after the cut, and undefined if the store has none. */
  constructor(
    store: ObjectStore,
    cache: FileCache,
    checkpointId: number,
    liveness: Liveness | undefined,
    group: TaskGroup,
  ) {
    this.#store = store;
    this.#cache = cache;
    this.#checkpointId = checkpointId;
    this.#liveness = liveness;
    this.#group = group;
  }

  /** Resolves to the objects that hold the file's first `size` bytes. */
  file(file: LocalFile, size: number, kind: 'sst' | 'log', mayCompress: boolean): Promise<StoredPart[]> {
    return this.#group.run(() => this.#limit(() => this.#file(file, size, kind, mayCompress)));
  }

  async #file(
    file: LocalFile,
    size: number,
    kind: 'sst' | 'log',
    mayCompress: boolean,
  ): Promise<StoredPart[]> {
    const { signal } = this.#group;
    signal.throwIfAborted();
    const isInStore = (part: StoredPart): boolean => this.#isInStore(part);
    const known = file.copies.findLast(([first]) => first && isInStore(first)) ?? file.copies.at(-1) ?? [];
    const parts = partsToReuse(known, size, isInStore);
    const start = sumOfSizes(parts.map(contentOf));
    if (start === size) return parts;

    await untilAborted(file.arrived?.(), signal);
    // Bytes that go up again get a new checksum, which must not bless damage done to them since.
    const path = this.#cache.pathOf(file.cacheName);
    let offset = start;
    for (const part of known.slice(parts.length)) {
      if (!(await holdsPart(path, offset, part, signal))) throw damaged(path);
      offset += contentOf(part).size;
    }
    try {
      const object = newDataName(this.#checkpointId, kind);
      const part = await this.#put(object, path, start, size - start, mayCompress);
      // Damage does not heal, so bytes that are sound after their upload were sound during it.
      if (kind === 'log') writesIn.set(part, await writesInLog(path, start, size - start));
      else await checkTable(path, size);
      if (kind === 'sst') this.#cache.markWhole(file.cacheName);
      uploadedTo.set(part, this.#liveness?.head.storeId ?? null);
      this.bytes += part.size;
      this.#remember(file, [...parts, part]);
      return [...parts, part];
    } catch (error) {
      throw existsSync(path) ? error : localDamage(`The local file ${path} is missing`, error);
    }
  }

  /** Keeps the copies in the order of their checkpoints, one for each first object. */
  #remember(file: LocalFile, copy: readonly StoredPart[]): void {
    const extended = file.copies.find(([first]) => first === copy[0]);
    if (this.#isForLaterSnapshot(extended?.at(-1))) return;
    const others = file.copies.filter((other) => other !== extended);
    const later = others.filter(([first]) => this.#isForLaterSnapshot(first));
    file.copies = [...others.filter((other) => !later.includes(other)), copy, ...later].slice(-MAX_COPIES);
  }

  /** Of two snapshots that overlap, the later one's objects stay live whichever is committed. */
  #isForLaterSnapshot(part: StoredPart | undefined): boolean {
    if (!part || uploadedTo.get(part) !== (this.#liveness?.head.storeId ?? null)) return false;
    return idInName(part.object)! > this.#checkpointId;
  }

  async #put(
    object: string,
    path: string,
    start: number,
    size: number,
    mayCompress: boolean,
  ): Promise<StoredPart> {
    const { signal } = this.#group;
    const content = { size, crc32: 0 };
    if (!mayCompress || size > Math.min(MAX_COMPRESSED_PART_BYTES, this.#compressionLeft)) {
      const put = (buffer?: Buffer): Promise<void> =>
        this.#store.put(object, summed(path, start, content, buffer), { size, signal });
      await (isBuiltIn(this.#store) ? withChunk(put) : put()); // A user's store may keep the chunks.
      return { object, ...content };
    }
    this.#compressionLeft -= size;
    const bytes = Buffer.allocUnsafeSlow(size);
    if (!(await fillFromLocal(path, start, bytes))) throw damaged(path);
    content.crc32 = crc32(bytes);
    const packed = await compress(bytes);
    await this.#store.put(object, once(packed ?? bytes), { size: (packed ?? bytes).length, signal });
    return packed
      ? { object, size: packed.length, crc32: crc32(packed), snappy: content }
      : { object, ...content };
  }

  /** An id above the head's says nothing unless we put the object in this very store ourselves. */
  #isInStore(part: StoredPart): boolean {
    const head = this.#liveness?.head;
    const id = idInName(part.object)!;
    const ours = uploadedTo.get(part) === (head?.storeId ?? null) && id <= this.#checkpointId;
    return (ours && id > (head?.id ?? -1)) || this.#liveness?.retains(part.object) === true;
  }
}

/**
 * The leading parts that a snapshot of the file's first `size` bytes refers to again. When a log's parts
 * pile up, the small ones at its end go up again as one, so their number levels off.
 */
export function partsToReuse(
  known: readonly StoredPart[],
  size: number,
  isInStore: (part: StoredPart) => boolean,
): StoredPart[] {
  const parts: StoredPart[] = [];
  let rest = size;
  for (const part of known) {
    if (contentOf(part).size > rest || !isInStore(part)) break;
    parts.push(part);
    rest -= contentOf(part).size;
  }
  if (rest > 0 && parts.length >= MAX_LOG_PARTS) {
    do rest += contentOf(parts.pop()!).size;
    while (parts.length > 0 && contentOf(parts.at(-1)!).size <= 2 * rest);
  }
  return parts;
}

/** The part's bytes. Its checksum is right once they have all been read. */
async function* summed(
  path: string,
  start: number,
  part: { size: number; crc32: number },
  buffer: Buffer | undefined,
): AsyncGenerator<Uint8Array> {
  let size = 0;
  for await (const chunk of readLocal(path, start, part.size, buffer)) {
    size += chunk.length;
    part.crc32 = crc32(chunk, part.crc32);
    yield chunk;
  }
  if (size < part.size) throw damaged(path);
}

async function* once(bytes: Uint8Array): AsyncGenerator<Uint8Array> {
  yield bytes;
}
