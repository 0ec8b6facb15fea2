import { hasCode } from '../../base/errors.js';
import type { Layout } from '../../shards/layout.js';
import type { Connection } from '../connection.js';
import { isIn } from '../records.js';
import type { ChangelogRecord } from '../types.js';
import type { RecordSpan } from './plan.js';

export interface ReplayRequest {
  readonly connection: Connection;
  readonly spans: readonly RecordSpan[];
  /** Nothing else uses them yet. If the replay fails, they are thrown away. */
  readonly shards: Layout;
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
  const result: ReplayResult = { records: 0, compacted: false, damage: undefined };
  for (const span of spans) {
    try {
      for await (const batch of connection.read(span.partition, span, signal)) {
        const records = batch.records.filter((record) => isIn(span.range, record));
        if (request.onRecord) records.forEach(request.onRecord);
        shards.write(records);
        result.records += records.length;
        result.compacted ||= batch.compacted;
        advance(batch.end - batch.start);
      }
    } catch (error) {
      if (!hasCode(error, 'CORRUPT') || shards.damaged) throw error;
      result.damage ??= error;
    }
  }
  return result;
}
