// All that the command may know of what a Kafka job has stored. It imports nothing else of the runtime.
import { replaceKeys } from '../admin/amend.js';
import { type StoredCheckpoint, withHandle } from '../admin/stored-rows.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import type { Key } from '../format/key-groups.js';
import { NEVER } from '../format/rows.js';
import { pack } from '../state/msgpack.js';
import type { KafkaOutput } from './client/types.js';
import {
  type Chunk,
  OUTBOX_STATE,
  outboxSpan,
  recordId,
  recordsOf,
  type Span,
  SPAN_KEY,
  StoredChunks,
} from './runtime/outbox.js';

export { copyPointer, expectState } from './runtime/partition-stores.js';
export { learnedPartitioner } from './partitioners.js';
export { storedSource } from './runtime/source-record.js';

export interface WaitingRecord extends KafkaOutput {
  readonly id: string;
  /** Only Kafka's note says whether it was. */
  readonly maybeSent: boolean;
}

/**
 * Shows `isSetAside` each record that waits in a partition's outbox, and commits a checkpoint without those that it
 * picks. With `noneIsSent`, the job sends the others even if Kafka has no note. Undefined if nothing had to change.
 */
export async function reviewOutput(
  stored: StoredCheckpoint,
  isSetAside: (record: WaitingRecord) => Promise<boolean>,
  { noneIsSent }: { noneIsSent: boolean },
): Promise<CheckpointRecord | undefined> {
  const handle = stored.checkpoint.handles[0]!; // A consumer has one backend for each partition.
  const state = handle.states.find(({ name }) => name === OUTBOX_STATE);
  if (!state) return undefined;
  const changes = new Map<Key, Chunk | Span>();
  await withHandle(stored, handle, { lazy: true }, async (backend) => {
    const { start, end, heldFrom = end } = outboxSpan(backend);
    if (noneIsSent && start < heldFrom) changes.set(SPAN_KEY, { start, end, heldFrom: start });
    const chunks = new StoredChunks(backend);
    for (let number = start; number < end; number++) {
      const chunk = chunks.get(number);
      const picked: number[] = [];
      for (const [index, record] of recordsOf(chunk).entries()) {
        const more = { id: recordId(number, index), maybeSent: number < heldFrom };
        if (record && (await isSetAside({ ...record, ...more }))) picked.push(index);
      }
      // A chunk keeps its number and its writer, which is what the note in Kafka names.
      if (picked.length > 0) changes.set(number, { ...chunk, setAside: picked.concat(chunk.setAside ?? []) });
    }
  });
  if (changes.size === 0) return undefined;
  const rowsByKey = Array.from(changes, ([key, value]) => ({
    key,
    rows: [{ key, payload: Buffer.from(pack(value)), deadline: NEVER }],
  }));
  return replaceKeys(stored, { operator: handle.operator, state }, rowsByKey);
}
