import { hasCode } from '../../base/errors.js';
import { readKeyGroup } from '../../key-groups/key-encoding.js';
import type { Shard } from '../../buffer/keyspace.js';
import type { Connection } from '../connection.js';
import type { RecordSpan } from './plan.js';
import { isIn } from '../records.js';
import type { ChangelogRecord } from '../types.js';

export interface ReplayRequest {
  readonly connection: Connection;
  readonly spans: readonly RecordSpan[];
  /** Nothing else uses them yet. If the replay fails, they are thrown away. */
  readonly shards: readonly Shard[];
  readonly signal: AbortSignal | undefined;
  readonly advance: (offsets: number) => void;
  readonly onRecord: ((record: ChangelogRecord) => void) | undefined;
}

export interface ReplayResult {
  records: number;
  compacted: boolean;
  /** The first CORRUPT error of the changelog. The rest of a span is skipped after one. */
  damage: unknown;
}

/** Applies the spans in order, holding one batch at a time. */
export async function replay(request: ReplayRequest): Promise<ReplayResult> {
  const { connection, spans, shards, signal, advance } = request;
  const shardOf: Shard[] = [];
  for (const shard of shards) {
    for (let group = shard.range.start; group < shard.range.end; group++) shardOf[group] = shard;
  }
  const result: ReplayResult = { records: 0, compacted: false, damage: undefined };
  for (const span of spans) {
    try {
      for await (const batch of connection.read(span.partition, span, signal)) {
        const records = batch.records.filter((record) => isIn(span.range, record));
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
