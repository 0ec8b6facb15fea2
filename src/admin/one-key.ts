// Reads or replaces what one state holds for one key.
import type { Backend } from '../backend/types.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import type { HandleRecord, StoredState } from '../format/handle.js';
import { intersect, keyGroupOf, type Key, type KeyGroupRange } from '../format/key-groups.js';
import { amend } from './amend.js';
import { type Source, withRange } from './source.js';
import { type Row, StoredRows } from './stored-rows.js';

export interface KeyAddress {
  readonly operator: string;
  readonly state: StoredState;
  readonly key: Key;
}

function groupOf({ keyGroups }: CheckpointRecord, key: Key): KeyGroupRange {
  const start = keyGroupOf(key, keyGroups);
  return { start, end: start + 1 };
}

/** The handle that owns the key. Undefined if the checkpoint has no such operator. */
export function ownerOf(
  checkpoint: CheckpointRecord,
  { operator, key }: KeyAddress,
): HandleRecord | undefined {
  const group = groupOf(checkpoint, key);
  return checkpoint.handles.find((handle) => handle.operator === operator && intersect(handle.range, group));
}

/** Gives `use` a backend with the key's rows, for which blocks are fetched and not a whole shard. */
export async function withKey<T>(
  source: Source,
  address: KeyAddress,
  use: (backend: Backend) => T | Promise<T>,
): Promise<T | undefined> {
  const { state, key } = address;
  const handle = ownerOf(source.checkpoint, address);
  if (!handle?.states.some(({ name }) => name === state.name)) return undefined;
  return withRange(source, handle, groupOf(source.checkpoint, key), { lazy: true }, async (backend) => {
    await new StoredRows(backend, state).load(key); // A read would wait too, but could not be interrupted.
    return use(backend);
  });
}

/** Commits a checkpoint in which the key has just these rows. It fences any running job. */
export function replaceKey(
  source: Source,
  address: KeyAddress,
  rows: readonly Row[],
): Promise<CheckpointRecord> {
  const { operator, state, key } = address;
  const group = groupOf(source.checkpoint, key);
  return amend(source, {
    touches: (handle, range) => handle.operator === operator && intersect(range, group) !== undefined,
    async apply(writer) {
      const stored = new StoredRows(writer.backend, state);
      for (const row of stored.of(key)) stored.delete(row);
      writer.inherit({ states: [state], listSequence: 0 });
      for (const row of rows) writer.put(state, row);
      return true;
    },
  });
}
