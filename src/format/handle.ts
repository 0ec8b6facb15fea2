// A handle as it is stored, with its changelog mark, shards and files. docs/architecture.md has the whole format.
import * as v from 'valibot';
import { isName } from '../base/options.js';
import { invalid } from '../base/errors.js';
import {
  hull,
  intersectAll,
  isSame,
  joinRanges,
  groupsIn,
  MAX_KEY_GROUPS,
  split,
  type KeyGroupRange,
} from './key-groups.js';
import { checkFormat, Count, DATA_NAME, FORMAT, FORMAT_WITH_GAPS, Nonce, parseOr } from './objects.js';
import type { Json } from './types.js';

const MAX_DEPTH = 100;

/** Whether a value comes back from `JSON.stringify` as it went in, undefined properties aside. */
export function isJson(value: unknown, depth = 0): value is Json {
  if (value === null || typeof value === 'string' || typeof value === 'boolean') return true;
  if (typeof value === 'number') return Number.isFinite(value);
  if (depth >= MAX_DEPTH) return false;
  if (Array.isArray(value)) return [...(value as unknown[])].every((item) => isJson(item, depth + 1));
  return (
    isPlainObject(value) &&
    Object.values(value).every((item) => item === undefined || isJson(item, depth + 1))
  );
}

export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== 'object' || value === null) return false;
  const prototype: unknown = Object.getPrototypeOf(value);
  // Object.prototype of any realm has no prototype of its own.
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

export function isOffsets(value: unknown): value is Record<string, string> {
  return isPlainObject(value) && Object.values(value).every((offset) => typeof offset === 'string');
}

// What a handle records about its backend's changelog.

export const CHANGELOG_ID = /^[0-9a-f]{32}$/;

const spanFields = { start: Count, end: Count };

const Position = v.pipe(
  v.object({
    partition: Count,
    /** Every change made before the barrier is below this, and none made after it. */
    offset: Count,
    /** Spans below `offset`, in order, that replay must skip: another writer's records for our keys. */
    skip: v.array(v.object(spanFields)),
    /** The writer's last batch. A changelog that lost its end and has grown again no longer holds it. */
    last: v.optional(v.object({ ...spanFields, crc32: Count })),
  }),
  v.check(({ skip, offset }) => {
    const edges = [...skip.flatMap(({ start, end }) => [start, end]), offset];
    return edges.every((edge, index) => edge >= (edges[index - 1] ?? 0));
  }, 'spans out of order'),
);

const ChangelogMarkSchema = v.object({
  log: v.pipe(v.string(), v.regex(CHANGELOG_ID)),
  /** How many partitions the key groups are cut over. */
  partitions: v.pipe(Count, v.minValue(1)),
  /** Between two handles with the same writer, the changelog holds every change. */
  writer: Nonce,
  /** A light handle has no shards, and builds on a snapshot by the same writer. */
  light: v.boolean(),
  /** Whether the changelog, replayed from offset 0, gives this state. */
  complete: v.boolean(),
  /** Milliseconds since 1970 at the barrier. No later change is older. */
  cutAt: Count,
  positions: v.array(Position),
});

/** A runtime's snapshot has this while its commits may follow it in the changelog. See changelog/commits.ts. */
const CommitMarkSchema = v.object({
  topic: v.string(),
  /** The topic's id, and the partition. */
  log: v.string(),
  /** The transactional id that writes the commits. */
  producerId: v.string(),
  /** Drawn each time that the partition is opened. */
  chain: Nonce,
  /** The number of the first commit that the snapshot lacks, and an offset that is not above it. */
  next: Count,
  offset: Count,
  /** Never stored. The handle stands for the commit before `next`, and a restore replays these offsets. */
  through: v.optional(v.object({ ...spanFields, next: Count })),
});

export type CommitMark = v.InferOutput<typeof CommitMarkSchema>;
export type ChangelogMark = v.InferOutput<typeof ChangelogMarkSchema>;
export type ChangelogPosition = v.InferOutput<typeof Position>;

/** The changelog partitions that hold these ranges, once for each part that they hold. The parallelism plays no part. */
export function partitionsOf(
  ranges: readonly KeyGroupRange[],
  partitions: number,
  keyGroups: number,
): { partition: number; range: KeyGroupRange }[] {
  return split({ start: 0, end: keyGroups }, partitions).flatMap((held, partition) =>
    intersectAll([held], ranges).map((range) => ({ partition, range })),
  );
}

/** Names one partition among those of all changelogs. */
export function partitionKey(log: string, partition: number): string {
  return `${log}/${partition}`;
}

/** The lowest offset that the marks have in each partition, by `partitionKey`. */
export function lowestOffsets(marks: readonly ChangelogMark[]): Map<string, number> {
  const lowest = new Map<string, number>();
  for (const { log, positions } of marks) {
    for (const { partition, offset } of positions) {
      const key = partitionKey(log, partition);
      lowest.set(key, Math.min(offset, lowest.get(key) ?? Infinity));
    }
  }
  return lowest;
}

function coversRanges(mark: ChangelogMark, ranges: readonly KeyGroupRange[], keyGroups: number): boolean {
  const expected = new Set(
    partitionsOf(ranges, mark.partitions, keyGroups).map(({ partition }) => partition),
  );
  return [...expected].join() === mark.positions.map(({ partition }) => partition).join();
}

// The handle itself.

export const MAX_SHARDS = 256;

/** Where a runtime keeps its own record: under this name in `meta`, or in the handle when that is handed on. */
export const RUNTIME_FIELD = 'kafka';

export const Name = v.custom<string>(isName, 'not a name');
export const KeyGroups = v.pipe(Count, v.minValue(1), v.maxValue(MAX_KEY_GROUPS));

const Range = v.pipe(
  v.object({ start: Count, end: KeyGroups }),
  v.check((range) => range.start < range.end, 'an empty range'),
);

/** Its input is typed `unknown`, because `Json` there makes a .d.ts too deep for our users' compilers. */
const Meta: v.GenericSchema<unknown, Json> = v.custom<Json>((value) => isJson(value), 'not JSON');

/** The most that one compressed object may expand to, since it is decompressed in memory. */
export const MAX_COMPRESSED_PART_BYTES = 8 * 2 ** 20;

const Part = v.pipe(
  v.object({
    object: v.pipe(v.string(), v.regex(DATA_NAME)),
    size: Count,
    crc32: Count,
    /** If the object is a Snappy block, the size and checksum of what it holds. */
    snappy: v.optional(
      v.object({ size: v.pipe(Count, v.maxValue(MAX_COMPRESSED_PART_BYTES)), crc32: Count }),
    ),
  }),
  v.check(
    (part) => part.size <= (part.snappy?.size ?? part.size),
    'a compressed object larger than its content',
  ),
);

const fileFields = {
  /** Names the file in local caches. Unlike its objects' names, it stays when the file is uploaded again. */
  id: Nonce,
  /** RocksDB's number for it, which is only unique within its shard. */
  number: Count,
  size: Count,
  /** The key groups that it may hold values for. They can reach beyond what its shard owns. */
  range: Range,
  /** The objects that, end to end, are the file. */
  parts: v.array(Part),
};

const Log = v.object(fileFields);
const Table = v.object({
  ...fileFields,
  level: v.pipe(Count, v.maxValue(6)),
  metadata: v.pipe(v.string(), v.base64()),
});

const Shard = v.pipe(
  v.object({
    range: Range,
    /** The sequence number of the last write, which a restored database must reach. */
    sequence: Count,
    tableSequence: Count,
    tables: v.array(Table),
    /** Oldest first. */
    logs: v.array(Log),
  }),
  v.check(
    (shard): boolean =>
      [...shard.tables, ...shard.logs].every((file) => sumOfSizes(file.parts.map(contentOf)) === file.size),
    'a file whose parts do not add up',
  ),
);

const State = v.object({
  name: Name,
  kind: v.picklist(['value', 'map', 'list', 'timers']),
  /** Whether it may hold deadlines. */
  expiring: v.boolean(),
  /** The clock of its deadlines: `own` if any was set under a caller's `now`. Absent if that is not known. */
  clock: v.optional(v.picklist(['wall', 'own'])),
  /** Whether a codec of the caller's may have written to it, so that no tool reads it as MessagePack. */
  customCodec: v.optional(v.literal(true)),
  /** The ids of such codecs, sorted. A codec must be able to read them all. */
  codecIds: v.optional(v.array(Name)),
  /** Whether the default codec has written to it. If absent, it has unless a codec of the caller's has. */
  defaultCodec: v.optional(v.boolean()),
});

export const Format = v.picklist([FORMAT, FORMAT_WITH_GAPS]);

/** Key groups that a running backend took over from checkpoint `from`. `by` is new at each rescale. */
const Gain = v.object({ range: Range, from: Count, by: Nonce });

export const HandleSchema = v.pipe(
  v.object({
    format: Format,
    /** Null if the store had no job when the snapshot was taken. */
    storeId: v.nullable(Nonce),
    checkpointId: Count,
    operator: Name,
    keyGroups: KeyGroups,
    /** How many cells the job-wide shard grid has. */
    cells: v.pipe(Count, v.minValue(1), v.maxValue(MAX_SHARDS)),
    /** The span of `ranges`, which is only stored if it is not that one range. */
    range: v.object({ start: Count, end: Count }),
    ranges: v.optional(v.array(Range)),
    gained: v.optional(v.array(Gain)),
    bytes: Count,
    bytesUploaded: Count,
    /** `givenAt` is the checkpoint id that an offset came with. Where handles differ, the highest wins. */
    offsets: v.array(v.object({ source: v.string(), offset: v.string(), givenAt: Count })),
    meta: v.optional(Meta),
    /** The runtime's record in the checkpoint that the backend restored, if `meta` has none. */
    [RUNTIME_FIELD]: v.optional(Meta),
    /** The id of the store whose checkpoint this store began with. */
    seededFrom: v.optional(Nonce),
    /** Some of its files were restored lazily, and had yet to be downloaded and checked. */
    unverified: v.optional(v.literal(true)),
    states: v.array(State),
    /** Higher than the position of any list item here, so items pushed after a restore sort last. */
    listSequence: Count,
    shards: v.array(Shard),
    changelog: v.optional(ChangelogMarkSchema),
    commits: v.optional(CommitMarkSchema),
  }),
  v.transform(({ ranges, ...handle }) => ({ ...handle, ranges: ranges ?? [{ ...handle.range }] })),
  v.check(
    ({ range, ranges, keyGroups }) =>
      range.end <= keyGroups &&
      ranges.every(({ start, end }) => start < end) &&
      isSame([range, ...ranges], [hull(ranges), ...joinRanges(ranges)]),
    'ranges that are out of order, or not those of its range',
  ),
  v.check(({ shards, ranges, changelog }) => {
    const held = shards.map((shard) => shard.range);
    return changelog?.light
      ? held.length === 0
      : groupsIn(held) === groupsIn(ranges) && isSame(joinRanges(held), ranges);
  }, 'shards that do not cover the range'),
  v.check(
    ({ changelog, ranges, keyGroups }) => !changelog || coversRanges(changelog, ranges, keyGroups),
    'changelog positions that do not cover the range',
  ),
);

export type Gain = v.InferOutput<typeof Gain>;
export type StoredPart = v.InferOutput<typeof Part>;
export type StoredLog = v.InferOutput<typeof Log>;
export type StoredTable = v.InferOutput<typeof Table>;
export type StoredFile = StoredLog | StoredTable;
export type StoredShard = v.InferOutput<typeof Shard>;
export type StoredState = v.InferOutput<typeof State>;
export type HandleRecord = v.InferOutput<typeof HandleSchema>;

/** The fields of a handle that say what it owns. */
export function owning(ranges: readonly KeyGroupRange[]): Pick<HandleRecord, 'format' | 'range' | 'ranges'> {
  return {
    format: ranges.length === 1 ? FORMAT : FORMAT_WITH_GAPS,
    range: hull(ranges),
    ranges: [...ranges],
  };
}

/** Checks a handle that a caller passed in. */
export function parseHandle(handle: unknown): HandleRecord {
  checkFormat((handle as { format?: unknown } | null | undefined)?.format, 'A handle', FORMAT_WITH_GAPS);
  return parseOr(HandleSchema, handle, (fault) =>
    invalid(`Not a handle (${fault}); pass what snapshot() resolved to, whole`),
  );
}

/** What two records of one name and kind say together, as when a rescale joins their backends. */
export function mergeStates(a: StoredState, b: StoredState): StoredState {
  const codecIds = [...new Set([...(a.codecIds ?? []), ...(b.codecIds ?? [])])].sort();
  const clock = a.clock === 'own' ? a.clock : (b.clock ?? a.clock);
  const merged: StoredState = {
    name: a.name,
    kind: a.kind,
    expiring: a.expiring || b.expiring,
    ...(clock && { clock }),
    ...((a.customCodec || b.customCodec) && { customCodec: true }),
    ...(codecIds.length > 0 && { codecIds }),
  };
  const defaultCodec = hasDefaultCodec(a) || hasDefaultCodec(b);
  return defaultCodec === hasDefaultCodec(merged) ? merged : { ...merged, defaultCodec };
}

export function hasDefaultCodec({ defaultCodec, customCodec, codecIds }: StoredState): boolean {
  return defaultCodec ?? !(customCodec || codecIds);
}

export function isLight(handle: HandleRecord): boolean {
  return handle.changelog?.light === true;
}

/** Whether part of its state is only in a changelog. */
export function needsReplay(handle: HandleRecord): boolean {
  const { next, through } = handle.commits ?? {};
  return isLight(handle) || (through !== undefined && through.next !== next);
}

export function kindOf(file: object): 'sst' | 'log' {
  return 'level' in file ? 'sst' : 'log';
}

/** The size and checksum of the file's bytes that a part stands for. */
export function contentOf(part: StoredPart): { size: number; crc32: number } {
  return part.snappy ?? part;
}

/** What it takes to download these files. */
export function storedBytesOf(files: readonly StoredFile[]): number {
  return sumOfSizes(files.flatMap((file) => file.parts));
}

export function filesOf(shards: readonly StoredShard[]): StoredFile[] {
  return shards.flatMap((shard) => [...shard.logs, ...shard.tables]);
}

/** Every object that the handles refer to, by name. */
export function objectsOf(handles: readonly Pick<HandleRecord, 'shards'>[]): Map<string, StoredPart> {
  const parts = handles.flatMap((handle) => filesOf(handle.shards).flatMap((file) => file.parts));
  return new Map(parts.map((part) => [part.object, part]));
}

export function sumOfSizes(items: Iterable<{ readonly size: number }>): number {
  let sum = 0;
  for (const item of items) sum += item.size;
  return sum;
}
