// The commits that a runtime makes between two snapshots: how they are stored, found and replayed.
// The runtime's commit-log.ts writes them, and has the rules.
//
// A commit is cut into parts, each the value of one record:
//
//   commit  | length of the JSON: u32 BE | `Commit` as JSON | the changed rows, as in records.ts |
//   part    | chain: 12 bytes | the commit's number: u48 BE | index: u32 BE | count of parts: u32 BE | bytes |
//
// A chain's commits are numbered without a gap, so a reader can tell that one is missing, whatever removed it.
import { asBuffer } from '../base/bytes.js';
import { hasCode, KeyGroupsError } from '../base/errors.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import type { CommitMark } from '../format/handle.js';
import type { Json, Offsets } from '../format/types.js';
import type { StateCatalog } from '../state/catalog.js';
import { Connection } from './connection.js';
import { decodeRecords } from './records.js';
import type { Changelog, ChangelogRecord, OffsetSpan } from './types.js';

/** All that a snapshot's handle would have, but for the rows. */
export interface Commit extends StateCatalog {
  readonly offsets: Offsets;
  readonly meta: Json;
}

const [NUMBER_AT, INDEX_AT, COUNT_AT, BYTES_AT] = [12, 18, 22, 26];

/** No part is longer than `maxBytes`. */
export function encodeCommit(
  { chain, next }: Pick<CommitMark, 'chain' | 'next'>,
  commit: Commit,
  rows: Buffer,
  maxBytes: number,
): Buffer[] {
  const json = Buffer.from(JSON.stringify(commit));
  const bytes = Buffer.concat([Buffer.alloc(4), json, rows]);
  bytes.writeUInt32BE(json.length);
  const room = Math.max(1, maxBytes - BYTES_AT);
  const count = Math.ceil(bytes.length / room);
  const header = Buffer.alloc(BYTES_AT);
  header.write(chain, 'hex');
  header.writeUIntBE(next, NUMBER_AT, 6);
  header.writeUInt32BE(count, COUNT_AT);
  return Array.from({ length: count }, (_, index) => {
    header.writeUInt32BE(index, INDEX_AT);
    return Buffer.concat([header, bytes.subarray(index * room, (index + 1) * room)]);
  });
}

interface Search {
  /** Ends the writer's open transaction and refuses its later ones, so that the last commit found stays the last. */
  readonly fence?: boolean;
  /** Passes over the commits that are missing, instead of failing with INEXACT. */
  readonly bestEffort?: boolean;
  readonly signal: AbortSignal | undefined;
}

/**
 * The snapshot, moved on to the last commit after it: with that one's offsets, `meta` and states, and a mark that makes
 * a restore replay up to there. Any other checkpoint is returned as it is.
 */
export async function latestCommit(
  snapshot: CheckpointRecord,
  changelog: Changelog,
  search: Search,
): Promise<CheckpointRecord> {
  const handle = snapshot.handles[0]!;
  if (!handle.commits) return snapshot;
  const { through, last } = await findCommits(handle.commits, changelog, search);
  const { offsets, meta, states, listSequence } = last ?? { ...handle, offsets: snapshot.offsets };
  const entries = Object.entries(offsets).map(([source, offset]) => ({
    source,
    offset,
    givenAt: snapshot.id,
  }));
  const commits = { ...handle.commits, through };
  const moved = { ...handle, offsets: entries, meta, states: [...states], listSequence, commits };
  return { ...snapshot, offsets, handles: [moved] };
}

/** How far the commits after a mark go. */
export async function findCommits(
  mark: CommitMark,
  changelog: Changelog,
  { fence = false, bestEffort = false, signal }: Search,
): Promise<{ through: NonNullable<CommitMark['through']>; last: Commit | undefined }> {
  const connection = await Connection.open(changelog, undefined, signal).catch((cause: unknown) => {
    if (!hasCode((cause as Error | undefined)?.cause, 'NOT_FOUND')) throw cause;
    throw lost(changelog, 'it does not exist', cause);
  });
  try {
    // These come before the fence, whose record would make a log that is too short longer at each try.
    if (connection.commitLogId !== mark.log)
      throw lost(connection, `they were written to another, or ${mark.topic} was deleted and created again`);
    const { start, end: stableEnd } = await connection.bounds(0, signal);
    if (stableEnd < mark.offset && !(await connection.reaches(mark.offset, signal)))
      throw lost(connection, `it ends before offset ${mark.offset}`);

    const end = fence ? await connection.fence(mark.producerId, signal) : stableEnd;
    const span = { start: Math.max(start, mark.offset), end };
    let [next, last]: [number, Buffer?] = [mark.next];
    for await (const { number, json } of commitsIn(connection, mark, span, bestEffort, signal))
      [next, last] = [number + 1, json];
    if (!last && start > mark.offset && !bestEffort)
      throw lost(connection, `the offsets from ${mark.offset} up to ${start} are gone`);
    return { through: { ...span, next }, last: last && (JSON.parse(last.toString()) as Commit) };
  } finally {
    await connection.close();
  }
}

/** Applies the rows of the commits that `latestCommit` found, and resolves to how many rows there were. */
export async function replayCommits(
  connection: Connection,
  mark: CommitMark,
  apply: (rows: readonly ChangelogRecord[]) => void,
  { bestEffort = false, signal }: Search,
): Promise<number> {
  const through = mark.through!;
  let [next, count] = [mark.next, 0];
  for await (const { number, rows } of commitsIn(connection, mark, through, bestEffort, signal)) {
    const records = decodeRecords(rows, 0);
    if (!records) throw lost(connection, `commit ${number} is damaged`);
    apply(records);
    [next, count] = [number + 1, count + records.length];
  }
  if (next !== through.next) throw lost(connection, `commit ${next} is gone`);
  return count;
}

/** The whole commits of the mark's chain, from its `next` on. */
async function* commitsIn(
  connection: Connection,
  { chain, next }: CommitMark,
  span: OffsetSpan,
  bestEffort: boolean,
  signal: AbortSignal | undefined,
): AsyncGenerator<{ number: number; json: Buffer; rows: Buffer }> {
  let parts: Buffer[] = [];
  try {
    for await (const { records } of connection.read(0, span, signal)) {
      for (const { value } of records) {
        const part = value && asBuffer(value);
        if (!part || part.length <= BYTES_AT || part.toString('hex', 0, NUMBER_AT) !== chain) continue;
        const [number, index] = [part.readUIntBE(NUMBER_AT, 6), part.readUInt32BE(INDEX_AT)];
        if (number < next) continue;
        if (number > next || index !== parts.length) {
          if (!bestEffort) throw lost(connection, `commit ${next} is gone`);
          [next, parts] = [index === 0 ? number : number + 1, []];
          if (index > 0) continue;
        }
        if (parts.push(part.subarray(BYTES_AT)) < part.readUInt32BE(COUNT_AT)) continue;
        const bytes = Buffer.concat(parts.splice(0));
        const rowsAt = 4 + bytes.readUInt32BE();
        yield { number: next++, json: bytes.subarray(4, rowsAt), rows: bytes.subarray(rowsAt) };
      }
    }
  } catch (cause) {
    throw hasCode(cause, 'CORRUPT') ? lost(connection, 'a part of it cannot be read', cause) : cause;
  }
  if (parts.length > 0 && !bestEffort) throw lost(connection, `the end of commit ${next} is gone`);
}

function lost({ location }: { location: string }, why: string, cause?: unknown): KeyGroupsError {
  return new KeyGroupsError(
    'INEXACT',
    `The commits after the last snapshot cannot be read from ${location}: ${why}; to go on from the snapshot, and ` +
      "emit again what came after it, start the job with changelog: { onInexact: 'snapshot' }",
    cause ? { cause } : undefined,
  );
}
