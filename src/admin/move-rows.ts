import type { HandleRecord, StoredState } from '../format/handle.js';
import type { RowWriter } from './row-writer.js';
import { piecesOf, type Source, withRange } from './source.js';
import { forEachRow, type Row } from './stored-rows.js';

/**
 * Copies each row of the handle's states, as it is stored, to the writer that `route` picks. Undefined leaves
 * the row out. A writer should `inherit` the handle first.
 */
export async function moveRows(
  source: Source & { readonly handle: HandleRecord },
  route: (row: Row, state: StoredState) => RowWriter | undefined,
): Promise<void> {
  const { handle, signal } = source;
  for (const range of piecesOf(handle)) {
    await withRange(source, handle, range, {}, async (backend) => {
      for (const state of handle.states)
        await forEachRow(backend, state, signal, (row) => route(row, state)?.put(state, row));
    });
  }
}
