// Reading a run through its index: listed rows by their keys, and only the unknown span by a range read.
import { type Bounds, READ_BYTES, type Rows } from '../shards/engine.js';
import { END, GAP_ROWS, type RowId, type RunIndex, type Span } from './run-index.js';
import { type Run, startingWith } from './runs.js';

/** One shard's rows, without the writes that still wait. */
export interface RowSource {
  get(storedKey: Buffer): Buffer | undefined;
  query(bounds: Bounds, limit: number, values: boolean): Rows;
}

/** The first rows of `run`. There may be fewer than `limit`, but at least one unless it is `finished`. */
export function readRun(source: RowSource, index: RunIndex, run: Run, limit: number, values: boolean): Rows {
  const { prefix, gte, lt, reverse = false } = run;
  // The end of a whole run is the only bound that does not start with the prefix.
  const to = lt[prefix.length - 1] === prefix.at(-1) ? idOf(prefix, lt) : END;
  const wanted = { from: idOf(prefix, gte), to };
  const read = { source, index, run, limit, values };
  const gap = index.gapBefore(wanted, reverse);
  if (gap) readUnknown({ ...read, limit: GAP_ROWS, values: false }, gap);
  const spans = index.split(wanted);
  if (reverse) spans.reverse();
  for (let part = 0; part < spans.length; part++) {
    const span = spans[part]!;
    if (span.from === span.to) continue;
    const { rows, finished } = part === 1 ? readUnknown(read, span) : readListed(read, span);
    if (rows.length === 0) continue;
    return { rows, finished: finished && spans.slice(part + 1).every((later) => later.from === later.to) };
  }
  return { rows: [], finished: true };
}

interface Read {
  readonly source: RowSource;
  readonly index: RunIndex;
  readonly run: Run;
  readonly limit: number;
  readonly values: boolean;
}

function readListed({ source, index, run, limit, values }: Read, span: Span): Rows {
  const rows: Buffer[] = [];
  for (let bytes = 0; ;) {
    const ids = index.listedIn(span, limit, run.reverse ?? false);
    for (const id of ids) {
      const storedKey = keyOf(run.prefix, id);
      const value = values ? source.get(storedKey) : storedKey;
      // The index misses no live row, but it is allowed to list one that has gone.
      if (!value) index.delete(id);
      else rows.push(storedKey, value);
      bytes += storedKey.length + (value?.length ?? 0);
      if (bytes > READ_BYTES && rows.length > 0) return { rows, finished: false };
    }
    if (rows.length > 0 || ids.length < limit) return { rows, finished: ids.length < limit };
  }
}

function readUnknown({ source, index, run, limit, values }: Read, span: Span): Rows {
  const { prefix, reverse } = run;
  const lt = span.to === END ? startingWith(prefix).lt : keyOf(prefix, span.to);
  const found = source.query({ gte: keyOf(prefix, span.from), lt, reverse }, limit, values);
  const { rows, finished } = found;
  let seen = span;
  if (!finished) {
    const last = idOf(prefix, rows.at(-2)!);
    seen = reverse ? { from: last, to: span.to } : { from: span.from, to: `${last}\0` };
  }
  if (index.learnsFrom(seen)) {
    const ids: RowId[] = [];
    for (let at = 0; at < rows.length; at += 2) ids.push(idOf(prefix, rows[at]!));
    index.learn(seen, ids);
  }
  return found;
}

function idOf(prefix: Buffer, storedKey: Buffer): RowId {
  return storedKey.toString('latin1', prefix.length);
}

function keyOf(prefix: Buffer, id: RowId): Buffer {
  const storedKey = Buffer.allocUnsafe(prefix.length + id.length);
  storedKey.set(prefix);
  for (let at = 0; at < id.length; at++) storedKey[prefix.length + at] = id.charCodeAt(at);
  return storedKey;
}
