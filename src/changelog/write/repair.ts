import { isIn } from '../records.js';
import type { RecordSpan } from '../restore/plan.js';
import type { Connection } from '../connection.js';

/** Memory for remembering the keys of one span. A key that is forgotten may be repaired twice, which is harmless. */
const REPAIRED_KEYS_BYTES = 16 * 2 ** 20;

/** Calls `repair` once for each key that has a record in the span. */
export async function repairSpan(
  writer: {
    readonly connection: Connection;
    load(keys: readonly Uint8Array[]): Promise<void>;
    repair(key: Uint8Array): boolean;
  },
  span: RecordSpan,
  signal: AbortSignal | undefined,
  advance?: (offsets: number) => void,
): Promise<{ keys: number; compacted: boolean; allRepaired: boolean }> {
  const found = { keys: 0, compacted: false, allRepaired: true };
  const repaired = new Set<string>();
  let repairedBytes = 0;
  for await (const batch of writer.connection.read(span.partition, span, signal)) {
    found.compacted ||= batch.compacted;
    const keys = batch.records.filter((record) => isIn(span.range, record)).map(({ key }) => key);
    await writer.load(keys);
    for (const key of keys) {
      const id = Buffer.from(key.buffer, key.byteOffset, key.length).toString('latin1');
      if (repaired.has(id)) continue;
      if ((repairedBytes += key.length + 48) > REPAIRED_KEYS_BYTES) {
        repaired.clear();
        repairedBytes = 0;
      }
      repaired.add(id);
      found.keys++;
      if (!writer.repair(key)) found.allRepaired = false;
    }
    advance?.(batch.end - batch.start);
  }
  return found;
}
