import { expect, it } from 'vitest';
import { type Candidate, type Piece, planReplay, type Survey } from '../../../src/changelog/plan.js';

const range = { start: 0, end: 128 };
const compaction = { lagMs: 1000, tombstoneMs: 1000 };
const at = (id: number, offset: number, more: Partial<Candidate> = {}): Candidate => ({
  id,
  offsets: [offset],
  local: false,
  mayMissDeletes: false,
  ...more,
});
const bounds = (start: number, end: number): Partial<Piece> => ({ bounds: { start, end } });
const nothing = { committed: false, snapshots: [] };

/** Unless a row says otherwise: committed at 50, in a changelog of [0, 50), with snapshot 1 at 20. */
type Row = [name: string, piece: Partial<Piece>, survey: Partial<Survey>, expected: string | RegExp];

// prettier-ignore
const rows: Row[] = [
  ['replays only what follows the snapshot', {}, {}, 'snapshot 1, replay 20-50'],
  ['takes the highest snapshot, even a remote one', {}, { snapshots: [at(1, 20, { local: true }), at(2, 40)] }, 'snapshot 2, replay 40-50'],
  ['prefers the local of two as high', {}, { snapshots: [at(1, 40, { local: true }), at(2, 40)] }, 'snapshot 1, replay 40-50'],
  ['takes the later of two alike', {}, { snapshots: [at(1, 40), at(2, 40)] }, 'snapshot 2, replay 40-50'],
  ['passes over a snapshot above the committed offset', bounds(0, 60), { snapshots: [at(1, 20), at(2, 60)] }, 'snapshot 1, replay 20-50, trim 50-60'],
  ["takes a snapshot just at the changelog's start", bounds(20, 50), {}, 'snapshot 1, replay 20-50'],
  ['replays nothing over a snapshot at the committed offset', {}, { snapshots: [at(1, 50)] }, 'snapshot 1'],

  ['replays the whole changelog without a snapshot', {}, { snapshots: [] }, 'replay 0-50'],
  ['replays the whole changelog for a clean start', {}, { cleanStart: true }, 'replay 0-50'],
  ['takes a snapshot for a clean start if the changelog was truncated', bounds(10, 50), { cleanStart: true }, 'snapshot 1, replay 20-50'],
  ['takes a snapshot for a clean start if state is older than the changelog', {}, { cleanStart: true, complete: false }, 'snapshot 1, replay 20-50, incomplete'],
  ['replays the whole changelog if tombstones since the snapshot may be gone', {}, { snapshots: [at(1, 20, { mayMissDeletes: true })] }, 'replay 0-50'],
  ['refuses that if the changelog is incomplete', {}, { complete: false, snapshots: [at(1, 20, { mayMissDeletes: true })] }, /tombstones/],
  ['refuses an incomplete changelog without a snapshot', {}, { snapshots: [], complete: false }, /no usable snapshot/],
  ['refuses a truncated changelog without a snapshot, even at best effort', bounds(1, 50), { snapshots: [], bestEffort: true }, /needs offsets \[0, 50\)/],
  ['restores an empty changelog at offset 0', { offset: 0, ...bounds(0, 0) }, { snapshots: [] }, ''],

  ['trims what follows the committed offset', bounds(0, 70), {}, 'snapshot 1, replay 20-50, trim 50-70'],
  ["skips and trims a stranger's records", { skip: [{ start: 5, end: 9 }, { start: 30, end: 35 }, { start: 45, end: 50 }] }, {}, 'snapshot 1, replay 20-30 35-45, trim 5-9 30-35 45-50'],

  ['trims everything if nothing is committed', { offset: 0 }, nothing, 'trim 0-50'],
  ['trims what is left of a truncated changelog', { offset: 0, ...bounds(10, 50) }, nothing, 'trim 10-50, incomplete'],
  ['adopts everything on request', { offset: 0 }, { ...nothing, adopt: true }, 'replay 0-50, inexact'],
  ['refuses to adopt a truncated changelog', { offset: 0, ...bounds(10, 50) }, { ...nothing, adopt: true }, /no longer starts/],
  ['adopts a truncated changelog at best effort', { offset: 0, ...bounds(10, 50) }, { ...nothing, adopt: true, bestEffort: true }, 'replay 10-50, inexact, incomplete'],
  ['adopts nothing once there is a checkpoint', bounds(0, 70), { adopt: true }, 'snapshot 1, replay 20-50, trim 50-70'],

  ["refuses an offset above the changelog's end", bounds(0, 49), {}, /holds \[0, 49\)/],
  ["refuses an offset below the changelog's start", bounds(51, 70), {}, /holds \[51, 70\)/],
  ["refuses a snapshot below the changelog's start", bounds(21, 50), {}, /needs offsets \[20, 50\)/],
  ['refuses another changelog', { bounds: undefined }, {}, /another changelog/],
  ['refuses a changelog that was rewritten', { rewritten: true }, {}, /no longer holds/],
  ['trims a tail at 90% of the compaction lag', { ...bounds(0, 70), uncommittedSince: 9100 }, { compaction }, 'snapshot 1, replay 20-50, trim 50-70'],
  ['refuses a tail that is older', { ...bounds(0, 70), uncommittedSince: 9099 }, { compaction }, /old enough/],
  ['minds no age without compaction', { ...bounds(0, 70), uncommittedSince: 0 }, {}, 'snapshot 1, replay 20-50, trim 50-70'],
  ['needs no proof where nothing is replayed', { ...bounds(0, 70), uncommittedSince: 0 }, { compaction, snapshots: [at(1, 50)] }, 'snapshot 1, trim 50-70'],
  ['needs no changelog where nothing is replayed', { bounds: undefined }, { snapshots: [at(1, 50)] }, 'snapshot 1, incomplete'],

  ['goes to the end at best effort, past an old tail', { ...bounds(0, 70), uncommittedSince: 0 }, { compaction, bestEffort: true }, 'snapshot 1, replay 20-70, inexact, incomplete'],
  ['replays what is left at best effort', bounds(30, 45), { bestEffort: true }, 'snapshot 1, replay 30-45, inexact, incomplete'],
  ['replays nothing of another changelog at best effort', { bounds: undefined }, { bestEffort: true }, 'snapshot 1, inexact, incomplete'],
  ['stays exact under bestEffort when it can', bounds(0, 70), { bestEffort: true }, 'snapshot 1, replay 20-50, trim 50-70'],
];

function planOf(pieces: Partial<Piece>[], survey: Partial<Survey>): string {
  const piece = {
    range,
    offset: 50,
    skip: [],
    bounds: { start: 0, end: 50 },
    rewritten: false,
    uncommittedSince: undefined,
  };
  const plan = planReplay({
    now: 10_000,
    compaction: undefined,
    committed: true,
    complete: true,
    pieces: pieces.map((changes, partition) => ({ ...piece, partition, ...changes })),
    snapshots: [at(1, 20)],
    cleanStart: false,
    adopt: false,
    bestEffort: false,
    ...survey,
  });
  if ('fault' in plan) return `refused: ${plan.fault}`;
  const spans = (verb: 'replay' | 'trim'): string | false =>
    plan[verb].length > 0 && [verb, ...plan[verb].map(({ start, end }) => `${start}-${end}`)].join(' ');
  const snapshot = plan.snapshotId !== undefined && `snapshot ${plan.snapshotId}`;
  return [snapshot, spans('replay'), spans('trim'), !plan.exact && 'inexact', !plan.complete && 'incomplete']
    .filter(Boolean)
    .join(', ');
}

it.each(rows)('%s', (_, piece, survey, expected) => {
  expect(planOf([piece], survey)).toEqual(
    typeof expected === 'string' ? expected : expect.stringMatching(expected),
  );
});

it('gives each piece its own offsets, and refuses all if one is at fault', () => {
  const snapshots = [at(1, 0, { offsets: [20, 5] })];
  expect(planOf([{}, { offset: 8, ...bounds(0, 9) }], { snapshots })).toBe(
    'snapshot 1, replay 20-50 5-8, trim 8-9',
  );
  expect(planOf([{}, { offset: 8, ...bounds(6, 9) }], { snapshots })).toMatch(/^refused.*partition 1/);
});
