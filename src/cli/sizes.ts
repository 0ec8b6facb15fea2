// Where an operator's bytes are, from its handles alone.
import { filesOf, storedBytesOf, type HandleRecord } from '../format/handle.js';
import { intersect, type KeyGroupRange, formatRange, split, widthOf } from '../format/key-groups.js';
import { formatBytes, table } from './format.js';

const MIN_BARS = 16;
const MAX_BARS = 64;
const BAR_COLUMNS = 40;

export interface RangeSize {
  readonly range: KeyGroupRange;
  readonly bytes: number;
}

/**
 * Even ranges that follow the shard grid, each with an estimate of its bytes. A file is taken to be spread
 * evenly over its key groups, and the part of it that its shard does not own is left out.
 */
export function estimateSizes(handles: readonly HandleRecord[]): RangeSize[] {
  const { keyGroups, cells } = handles[0]!;
  const shards = handles.flatMap((handle) => handle.shards);
  const bars = Math.min(MAX_BARS, Math.max(MIN_BARS, cells));
  return split({ start: 0, end: keyGroups }, bars).map((range) => {
    let bytes = 0;
    for (const shard of shards) {
      const owned = intersect(shard.range, range);
      if (!owned) continue;
      for (const file of filesOf([shard])) {
        const shared = intersect(file.range, owned);
        if (shared) bytes += (storedBytesOf([file]) * widthOf(shared)) / widthOf(file.range);
      }
    }
    return { range, bytes: Math.round(bytes) };
  });
}

/** A bar shows bytes per key group, so that a wider range does not look like skew. */
export function sizeChart(sizes: readonly RangeSize[]): string[] {
  const densities = sizes.map(({ range, bytes }) => bytes / widthOf(range));
  const highest = Math.max(...densities);
  if (highest === 0) return ['Nothing is stored.'];
  const mean = sizes.reduce((sum, { bytes }) => sum + bytes, 0) / sizes.at(-1)!.range.end;
  const rows = sizes.map(({ range, bytes }, index) => [
    formatRange(range),
    formatBytes(bytes),
    '█'.repeat(Math.ceil((densities[index]! / highest) * BAR_COLUMNS)),
  ]);
  return [
    `Size by key group (the fullest range has ${(highest / mean).toFixed(1)} times the mean)`,
    ...table(rows, [1]),
  ];
}
