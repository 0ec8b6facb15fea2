// A copy that is made row by row. That lets it change the number of key groups, and take in a changelog.
import { invalid } from '../base/errors.js';
import { type CheckpointRecord, operatorsOf } from '../format/checkpoint.js';
import type { HandleRecord } from '../format/handle.js';
import { keyGroupOf, split, widthOf } from '../format/key-groups.js';
import type { ObjectStore } from '../store/object-store.js';
import { moveRows } from './move-rows.js';
import { assertNewStore, commitFirst, FILL_MEMORY_BYTES, uploadRows } from './new-store.js';
import { RowWriter } from './row-writer.js';
import { withScratchBackends } from './scratch-backend.js';
import type { Source } from './source.js';

const MIN_FILL_BYTES = 2 ** 20;

/** Makes `target` a new store whose one checkpoint has the source's id, rows, offsets and `meta`. */
export async function rewriteInto(
  source: Source,
  target: ObjectStore,
  { keyGroups, retain }: { keyGroups: number; retain: number },
): Promise<CheckpointRecord> {
  const { checkpoint, signal } = source;
  const operators = operatorsOf(checkpoint.handles).map((name) =>
    checkpoint.handles.filter(({ operator }) => operator === name),
  );
  for (const handles of operators) assertMetaFits(handles, keyGroups);
  await assertNewStore(target, signal);
  const uploaded: HandleRecord[] = [];
  for (const handles of operators)
    uploaded.push(...(await rewriteOperator(source, handles, target, keyGroups)));
  return commitFirst(target, uploaded, retain, signal);
}

/** Each handle keeps its `meta`, and there cannot be more handles than key groups. */
function assertMetaFits(handles: readonly HandleRecord[], keyGroups: number): void {
  if (handles.length <= keyGroups || new Set(handles.map(({ meta }) => JSON.stringify(meta))).size === 1)
    return;
  throw invalid(
    `The checkpoint has ${handles.length} subtasks with different meta, which ${keyGroups} key groups cannot keep; ` +
      `ask for at least ${handles.length}, or scale the job in first`,
  );
}

async function rewriteOperator(
  source: Source,
  handles: readonly HandleRecord[],
  store: ObjectStore,
  keyGroups: number,
): Promise<HandleRecord[]> {
  const { checkpoint, signal } = source;
  const { operator, cells } = handles[0]!;
  const isSame = keyGroups === checkpoint.keyGroups;
  const ranges = isSame
    ? handles.map(({ range }) => range)
    : split({ start: 0, end: keyGroups }, handles.length);
  // A grid with a cell for each key group may be that small only for lack of them, so it gets the default.
  const shards = !isSame && cells === checkpoint.keyGroups ? undefined : cells;
  const memoryBytes = Math.max(MIN_FILL_BYTES, Math.floor(FILL_MEMORY_BYTES / ranges.length));
  const each = { store, from: null, operator, keyGroups, shards, memoryBytes, signal };
  return withScratchBackends(
    ranges.map((range) => ({ ...each, range })),
    async (backends) => {
      const writers = backends.map((backend) => new RowWriter(backend));
      const writerOfGroup = ranges.flatMap((range, at) =>
        Array.from({ length: widthOf(range) }, () => writers[at]!),
      );
      for (const handle of handles) {
        for (const writer of writers) writer.inherit(handle);
        await moveRows({ ...source, handle }, ({ key }) => writerOfGroup[keyGroupOf(key, keyGroups)]);
      }
      const uploaded: HandleRecord[] = [];
      for (const [at, writer] of writers.entries()) {
        const { meta, kafka } = handles[at]!;
        const offsets = at === 0 ? checkpoint.offsets : {};
        const handle = await uploadRows(writer, { checkpointId: checkpoint.id, offsets, meta, signal });
        uploaded.push({ ...handle, ...(kafka !== undefined && { kafka }) });
      }
      return uploaded;
    },
  );
}
