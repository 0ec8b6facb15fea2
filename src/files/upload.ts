import { crc32 } from '@node-rs/crc32';
import pLimit from 'p-limit';
import {
  contentOf,
  kindOf,
  MAX_COMPRESSED_PART_BYTES,
  type StoredPart,
  type StoredShard,
  sumOfSizes,
} from '../checkpoint/handle.js';
import type { Liveness } from '../checkpoint/liveness.js';
import { idInName, newDataName } from '../checkpoint/names.js';
import { KeyGroupsError } from '../base/errors.js';
import { isBuiltIn } from '../store/guard.js';
import type { ObjectStore } from '../store/object-store.js';
import type { TaskGroup } from '../base/task-group.js';
import type { Cut, LocalFile } from '../snapshot/capture.js';
import { withChunk } from './chunk-pool.js';
import { compress } from './compression.js';
import type { FileCache } from './file-cache.js';
import { fillFromLocal, holdsPart, readLocal } from './read-local.js';

const CONCURRENT_UPLOADS = 16;
const MAX_LOG_PARTS = 8;
/** What one snapshot compresses at most. It bounds the memory, and the time, that a large one spends on it. */
const COMPRESSION_BUDGET_BYTES = 32 * 2 ** 20;
/**
 * New tables are compressed only while they are at most this share of their shard's. Off a whole shard it
 * would take only a tenth, and each restore would pay for the buffers and the decompression.
 */
const INCREMENT_SHARE = 0.5;

/** For each part that this thread uploaded, the id that its store had then. */
const uploadedTo = new WeakMap<StoredPart, string | null>();

/** Uploads what the store lacks of one snapshot's cuts. */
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

  async shard(cut: Cut): Promise<StoredShard> {
    const newTables = cut.tables.filter(({ file }) => file.parts.length === 0);
    const isIncrement = sumOfSizes(newTables) <= INCREMENT_SHARE * sumOfSizes(cut.tables);
    const stored = <T extends { file: LocalFile; size: number }>({ file, ...rest }: T) =>
      this.#group.run(async () => {
        const kind = kindOf(rest);
        const parts = await this.#limit(() =>
          this.#file(file, rest.size, kind, kind === 'log' || isIncrement),
        );
        return { id: file.id, ...rest, parts };
      });
    const [tables, logs] = await Promise.all([
      Promise.all(cut.tables.map(stored)),
      Promise.all(cut.logs.map(stored)),
    ]);
    return { ...cut, tables, logs };
  }

  async #file(
    file: LocalFile,
    size: number,
    kind: 'sst' | 'log',
    mayCompress: boolean,
  ): Promise<StoredPart[]> {
    const { signal } = this.#group;
    signal.throwIfAborted();
    const path = this.#cache.pathOf(file.cacheName);
    const known = file.parts;
    const parts = partsToReuse(known, size, (part) => this.#isInStore(part));
    const start = sumOfSizes(parts.map(contentOf));
    if (start === size) return parts;

    // Bytes that go up again get a new checksum, which must not bless damage done to them since.
    let offset = start;
    for (const part of known.slice(parts.length)) {
      if (!(await holdsPart(path, offset, part, signal))) throw damaged(path);
      offset += contentOf(part).size;
    }
    const part = await this.#put(
      newDataName(this.#checkpointId, kind),
      path,
      start,
      size - start,
      mayCompress,
    );
    uploadedTo.set(part, this.#liveness?.head.storeId ?? null);
    this.bytes += part.size;
    if (kind === 'sst') this.#cache.markWhole(file.cacheName);
    if (!this.#isForLaterSnapshot(file.parts.at(-1))) file.parts = [...parts, part];
    return [...parts, part];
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

function damaged(path: string): KeyGroupsError {
  return new KeyGroupsError(
    'CORRUPT',
    `The local file ${path} is damaged; reopen the backend from its last checkpoint`,
  );
}
