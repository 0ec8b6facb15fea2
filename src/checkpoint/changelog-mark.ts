// What a handle records about its backend's changelog. docs/format.md describes each field.
import * as v from 'valibot';
import { intersect, type KeyGroupRange, split } from '../key-groups/range.js';
import { Count, Nonce } from './envelope.js';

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

export const ChangelogMarkSchema = v.object({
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

export type ChangelogMark = v.InferOutput<typeof ChangelogMarkSchema>;
export type ChangelogPosition = v.InferOutput<typeof Position>;

/** The changelog partitions that hold a range, each with its part of it. The parallelism plays no part. */
export function partitionsOf(
  range: KeyGroupRange,
  partitions: number,
  keyGroups: number,
): { partition: number; range: KeyGroupRange }[] {
  return split({ start: 0, end: keyGroups }, partitions).flatMap((held, partition) => {
    const shared = intersect(held, range);
    return shared ? [{ partition, range: shared }] : [];
  });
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

export function coversRange(mark: ChangelogMark, range: KeyGroupRange, keyGroups: number): boolean {
  const expected = partitionsOf(range, mark.partitions, keyGroups);
  return (
    expected.length === mark.positions.length &&
    expected.every(({ partition }, index) => mark.positions[index]!.partition === partition)
  );
}
