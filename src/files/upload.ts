// Uploads what the store lacks of one snapshot's files, and proves that they hold every write before the barrier.
import { existsSync } from 'node:fs';
import { Readable } from 'node:stream';
import { crc32 } from '@node-rs/crc32';
import pLimit from 'p-limit';
import { untilAborted } from '../base/abort.js';
import type { TaskGroup } from '../base/task-group.js';
import {
  contentOf,
  MAX_COMPRESSED_PART_BYTES,
  kindOf,
  type StoredPart,
  type StoredShard,
  sumOfSizes,
} from '../format/handle.js';
import { formatRange } from '../format/key-groups.js';
import type { Liveness } from '../format/liveness.js';
import { idInName, newDataName } from '../format/objects.js';
import { gapIn } from '../rocksdb/write-log.js';
import { isBuiltIn, type ObjectStore } from '../store/object-store.js';
import type { FileCache } from './cache.js';
import {
  compress,
  checkTable,
  damaged,
  fillFromLocal,
  holdsPart,
  readSummed,
  withChunk,
  writesInLog,
} from './local-files.js';
import { type Cut, localDamage, type LocalFile, writesIn } from './cut.js';

/** Files that are being read, and pieces that are being sent from memory. */
const CONCURRENT_FILES = 16;
const CONCURRENT_PIECES = 64;
const MAX_LOG_PARTS = 8;
/** What one snapshot reads into memory at most. It also bounds the time that a large one spends compressing. */
const MEMORY_BUDGET_BYTES = 32 * 2 ** 20;
/** A larger piece is streamed from its file, unless it is to be compressed. */
const SMALL_PIECE_BYTES = 2 ** 20;
/**
 * New tables are compressed only while they are at most this share of their shard's. Off a whole shard it
 * would take only a tenth, and each restore would pay for the buffers and the decompression.
 */
const INCREMENT_SHARE = 0.5;
/** Two snapshots upload at once, and a log's parts are joined now and then. Older copies are dead. */
const MAX_COPIES = 4;

/** For each part that this thread uploaded, the id that its store had then. */
const uploadedTo = new WeakMap<StoredPart, string | null>();

type CutFile = Cut['logs'][number];
type Stored<T extends CutFile> = Omit<T, 'file'> & { id: string; parts: StoredPart[] };

export interface UploadedShards {
  readonly storeId: string | null;
  readonly shards: StoredShard[];
  readonly bytesUploaded: number;
  readonly unverified?: true;
}

/** Wherever it takes a `liveness`, undefined stands for a store with no head. */
export interface Upload {
  /** Whether all that was last stored of the files is still there, so that only new bytes have to go up. */
  isIncremental(liveness: Liveness): boolean;
  /**
   * Resolves once every object has its name and checksum. Small ones may still be on their way: see `landed`.
   * Called again under a later head, it uploads only what turns out not to be in the store after all.
   */
  send(liveness: Liveness | undefined): Promise<UploadedShards>;
  landed(): Promise<unknown>;
}

export function newUpload(
  store: ObjectStore,
  cache: FileCache,
  checkpointId: number,
  cuts: readonly Cut[],
  group: TaskGroup,
): Upload {
  const { signal } = group;
  const files = cuts.flatMap((cut) => [...cut.tables, ...cut.logs]).map(({ file }) => file);
  const fileLimit = pLimit(CONCURRENT_FILES);
  const pieceLimit = pLimit(CONCURRENT_PIECES);
  /** The objects for each file, chosen once: the two ends of a shard that lost its middle have the same files. */
  const chosen = new Map<CutFile, Promise<StoredPart[]>>();
  /** Each part that this snapshot has begun to upload, and when it has landed. */
  const sent = new Map<StoredPart, Promise<void>>();
  let memoryLeft = MEMORY_BUDGET_BYTES;

  return { isIncremental, send, landed: () => Promise.all(sent.values()) };

  function isIncremental(liveness: Liveness): boolean {
    return files.every(({ copies }) => (copies.at(-1) ?? []).every((part) => isInStore(part, liveness)));
  }

  async function send(liveness: Liveness | undefined): Promise<UploadedShards> {
    for (const [inCut, parts] of chosen)
      if (!(await parts).every((part) => isInStore(part, liveness))) chosen.delete(inCut);
    const shards = await Promise.all(cuts.map((cut) => sendShard(cut, liveness)));
    const parts = (await Promise.all(chosen.values())).flat();
    return {
      storeId: storeIdOf(liveness),
      shards,
      bytesUploaded: sumOfSizes(parts.filter((part) => sent.has(part))),
      ...(files.some((file) => file.arrived) && { unverified: true }),
    };
  }

  async function sendShard(cut: Cut, liveness: Liveness | undefined): Promise<StoredShard> {
    const newTables = cut.tables.filter(({ file }) => file.copies.length === 0);
    const isIncrement = sumOfSizes(newTables) <= INCREMENT_SHARE * sumOfSizes(cut.tables);
    const stored = async <T extends CutFile>(inCut: T): Promise<Stored<T>> => {
      const { file, ...rest } = inCut;
      const mayCompress = kindOf(inCut) === 'log' || isIncrement;
      const choose = (): Promise<StoredPart[]> => fileLimit(sendFile, inCut, mayCompress, liveness);
      if (!chosen.has(inCut)) chosen.set(inCut, group.run(choose));
      return { id: file.id, ...rest, parts: await chosen.get(inCut)! };
    };
    const [tables, logs] = await Promise.all([
      Promise.all(cut.tables.map(stored)),
      Promise.all(cut.logs.map(stored)),
    ]);

    const logged = logs.flatMap((log) => log.parts).flatMap((part) => writesIn.get(part) ?? []);
    const gap = gapIn(cut, logged);
    if (!gap) return { ...cut, tables, logs };
    throw localDamage(
      `The local logs of shard ${formatRange(cut.range)} have lost writes ${gap.first} to ${gap.last}`,
    );
  }

  /** Resolves to the objects that hold the file as far as the cut has it. */
  async function sendFile(
    inCut: CutFile,
    mayCompress: boolean,
    liveness: Liveness | undefined,
  ): Promise<StoredPart[]> {
    const { file, size } = inCut;
    signal.throwIfAborted();
    const isStored = (part: StoredPart): boolean => isInStore(part, liveness);
    const known = file.copies.findLast(([first]) => first && isStored(first)) ?? file.copies.at(-1) ?? [];
    const parts = partsToReuse(known, size, isStored);
    const start = sumOfSizes(parts.map(contentOf));
    if (start === size) return parts;

    await untilAborted(file.arrived?.(), signal);
    // Bytes that go up again get a new checksum, which must not bless damage done to them since.
    const path = cache.pathOf(file.cacheName);
    let offset = start;
    for (const part of known.slice(parts.length)) {
      if (!(await holdsPart(path, offset, part, signal))) throw damaged(path);
      offset += contentOf(part).size;
    }
    try {
      const kind = kindOf(inCut);
      const object = newDataName(checkpointId, kind);
      const { part, landing } = await sendPiece(object, path, start, size - start, mayCompress);
      // Damage does not heal, so bytes that are sound after they were read were sound then.
      if (kind === 'log') writesIn.set(part, await writesInLog(path, start, size - start));
      else await checkTable(path, size);
      if (kind === 'sst') cache.markWhole(file.cacheName);
      uploadedTo.set(part, storeIdOf(liveness));
      parts.push(part);
      // Another snapshot may build on the part only once it is stored.
      const rememberOnceLanded = async (): Promise<void> => {
        await landing;
        remember(file, parts, storeIdOf(liveness));
      };
      sent.set(part, group.run(rememberOnceLanded));
      return parts;
    } catch (error) {
      throw existsSync(path) ? error : localDamage(`The local file ${path} is missing`, error);
    }
  }

  /** Resolves when the bytes have been read, which for a piece in memory is before it has landed. */
  async function sendPiece(
    object: string,
    path: string,
    start: number,
    size: number,
    mayCompress: boolean,
  ): Promise<{ part: StoredPart; landing?: Promise<void> }> {
    const content = { size, crc32: 0 };
    if (size > Math.min(mayCompress ? MAX_COMPRESSED_PART_BYTES : SMALL_PIECE_BYTES, memoryLeft)) {
      const put = (buffer?: Buffer): Promise<void> =>
        store.put(object, readSummed(path, start, content, buffer), { size, signal });
      await (isBuiltIn(store) ? withChunk(put) : put()); // A user's store may keep the chunks.
      return { part: { object, ...content } };
    }
    memoryLeft -= size;
    const bytes = Buffer.allocUnsafeSlow(size);
    if (!(await fillFromLocal(path, start, bytes))) throw damaged(path);
    content.crc32 = crc32(bytes);
    const packed = mayCompress ? await compress(bytes) : undefined;
    const body = packed ?? bytes;
    const put = (): Promise<void> => store.put(object, Readable.from([body]), { size: body.length, signal });
    const stored = packed ? { size: packed.length, crc32: crc32(packed), snappy: content } : content;
    return { part: { object, ...stored }, landing: group.run(() => pieceLimit(put)) };
  }

  /** Keeps the copies in the order of their checkpoints, one for each first object. */
  function remember(file: LocalFile, copy: readonly StoredPart[], storeId: string | null): void {
    // Of two snapshots that overlap, the later one's objects stay live whichever is committed.
    const isForLaterSnapshot = (part: StoredPart | undefined): boolean =>
      !!part && uploadedTo.get(part) === storeId && idInName(part.object)! > checkpointId;
    const extended = file.copies.find(([first]) => first === copy[0]);
    if (isForLaterSnapshot(extended?.at(-1))) return;
    const others = file.copies.filter((other) => other !== extended);
    const later = others.filter(([first]) => isForLaterSnapshot(first));
    file.copies = [...others.filter((other) => !later.includes(other)), copy, ...later].slice(-MAX_COPIES);
  }

  /** An id above the head's says nothing unless we put the object in this very store ourselves. */
  function isInStore(part: StoredPart, liveness: Liveness | undefined): boolean {
    if (liveness?.isCommitted(part.object)) return true;
    if (uploadedTo.get(part) !== storeIdOf(liveness)) return false;
    const id = idInName(part.object)!;
    return sent.has(part) || (id > (liveness?.head.id ?? -1) && id <= checkpointId);
  }
}

function storeIdOf(liveness: Liveness | undefined): string | null {
  return liveness?.head.storeId ?? null;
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
