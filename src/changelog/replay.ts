import { hasCode } from '../base/errors.js';
import { readKeyGroup } from '../key-groups/key-encoding.js';
import type { Shard } from '../buffer/keyspace.js';
import type { Log } from './log.js';
import type { Stretch } from './plan.js';
import { isIn } from './records.js';
import type { ChangelogRecord } from './types.js';

export interface ReplayRequest {
  readonly log: Log;
  readonly stretches: readonly Stretch[];
  /** Nothing else uses them yet. If the replay fails, they are thrown away. */
  readonly shards: readonly Shard[];
  readonly signal: AbortSignal | undefined;
  readonly advance: (offsets: number) => void;
  readonly onRecord: ((record: ChangelogRecord) => void) | undefined;
}

export interface Replayed {
  records: number;
  compacted: boolean;
  /** The first CORRUPT error of the log. A stretch ends where it meets one. */
  damage: unknown;
}

/** Applies the stretches in order, holding one batch at a time. */
export async function replay(request: ReplayRequest): Promise<Replayed> {
  const { log, stretches, shards, signal, advance } = request;
  const shardOf: Shard[] = [];
  for (const shard of shards) {
    for (let group = shard.range.start; group < shard.range.end; group++) shardOf[group] = shard;
  }
  const result: Replayed = { records: 0, compacted: false, damage: undefined };
  for (const stretch of stretches) {
    try {
      for await (const batch of log.read(stretch.partition, stretch, signal)) {
        const records = batch.records.filter((record) => isIn(stretch.range, record));
        if (request.onRecord) records.forEach(request.onRecord);
        apply(records, shardOf);
        result.records += records.length;
        result.compacted ||= batch.compacted;
        advance(batch.end - batch.start);
      }
    } catch (error) {
      if (!hasCode(error, 'CORRUPT') || shards.some(({ db }) => db.damaged)) throw error;
      result.damage ??= error;
    }
  }
  return result;
}

function apply(records: readonly ChangelogRecord[], shardOf: readonly Shard[]): void {
  const written = new Set<Shard>();
  for (const { key, value } of records) {
    const shard = shardOf[readKeyGroup(key)]!;
    if (value) shard.db.put(key, value);
    else shard.db.delete(key);
    written.add(shard);
  }
  for (const shard of written) {
    shard.changed = true;
    shard.db.write();
  }
}
