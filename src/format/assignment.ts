// Which subtask owns each key group, when that need not be one even range each. Nothing here does I/O.
import * as v from 'valibot';
import { checkInteger, CheckedLater, parseOptions, type Schemas } from '../base/options.js';
import { invalid } from '../base/errors.js';
import {
  DEFAULT_CELLS,
  DEFAULT_KEY_GROUPS,
  checkKeyGroups,
  hashKey,
  joinRanges,
  type Key,
  keyGroupOf,
  type KeyGroupRange,
  split,
  widthOf,
} from './key-groups.js';

/** The subtask that owns each key group. Plain data. */
export type Assignment = readonly number[];

export interface AssignOptions {
  parallelism: number;
  /** Default: the length of `from` or `load`, else 128. */
  keyGroups?: number | undefined;
  /** The assignment in use. Subtasks keep their numbers, and those from `parallelism` up are removed. */
  from?: Assignment | undefined;
  /** The work of each key group, such as the sum of every backend's `load()`. */
  load?: readonly number[] | undefined;
}

/** A subtask is relieved when its load is this far over the mean. */
const TOLERATED_LOAD = 1.15;
/** It is brought down further if it can be, so that the next small change moves nothing. */
const INTENDED_LOAD = 1.1;

const listOf = (isItem: (item: number) => boolean, what: string): v.GenericSchema<number[] | undefined> =>
  v.optional(
    v.custom<number[]>((list) => Array.isArray(list) && [...list].every(isItem), `an array of ${what}`),
  );

const ASSIGN_OPTIONS = {
  parallelism: CheckedLater,
  keyGroups: CheckedLater,
  from: listOf((subtask) => Number.isInteger(subtask) && subtask >= 0, 'subtask numbers'),
  load: listOf((load) => Number.isFinite(load) && load >= 0, 'numbers that are not negative'),
} satisfies Schemas<AssignOptions>;

/** Without `from` or `load`, the ranges of `rangeOf`. With `from`, the balanced assignment that moves least. */
export function assign(options: AssignOptions): Assignment {
  const { from, load } = parseOptions('options', options, ASSIGN_OPTIONS);
  const keyGroups = checkKeyGroups(options.keyGroups ?? (from ?? load)?.length ?? DEFAULT_KEY_GROUPS);
  const parallelism = checkInteger('parallelism', options.parallelism, 1, keyGroups);
  if ([from, load].some((list) => list && list.length !== keyGroups))
    throw invalid(`from and load must have one entry for each of the ${keyGroups} key groups`);

  const owners =
    from ?? Array.from({ length: keyGroups }, (_, group) => Math.floor((group * parallelism) / keyGroups));
  if (!load?.some(Boolean)) return evenOut(owners, parallelism);
  const isSameJob = new Set(owners).size === parallelism && owners.every((subtask) => subtask < parallelism);
  return followLoad(isSameJob ? [...owners] : evenOut(owners, parallelism), parallelism, load);
}

/** What to pass a subtask's backend as `range`. */
export function rangesOf(subtask: number, assignment: Assignment): KeyGroupRange[] {
  checkInteger('subtask', subtask, 0, Number.MAX_SAFE_INTEGER);
  if (!Array.isArray(assignment) || !assignment.every(Number.isInteger)) throw notAnAssignment();
  return joinRanges(
    assignment.flatMap((owner, start) => (owner === subtask ? { start, end: start + 1 } : [])),
  );
}

/** The subtask that owns the key, under an assignment or among the even ranges of `rangeOf`. */
export function subtaskOf(key: Key, assignment: Assignment): number;
export function subtaskOf(key: Key, parallelism: number, keyGroups?: number): number;
export function subtaskOf(
  key: Key,
  job: Assignment | number,
  keyGroups: number = DEFAULT_KEY_GROUPS,
): number {
  if (!Array.isArray(job)) {
    const keyGroup = keyGroupOf(key, keyGroups);
    return Math.floor((keyGroup * checkInteger('parallelism', job, 1, keyGroups)) / keyGroups);
  }
  const subtask: unknown = job[hashKey(key) % job.length];
  if (!Number.isInteger(subtask)) throw notAnAssignment();
  return subtask as number;
}

function notAnAssignment(): Error {
  return invalid('An assignment is an array with a subtask number for each key group; get one from assign()');
}

/** Neighbouring key groups of one subtask. */
interface Run extends KeyGroupRange {
  readonly subtask: number;
}

/** Gives the subtasks shares that differ by one key group at most. Only a subtask that has too many gives any up. */
function evenOut(from: Assignment, parallelism: number): number[] {
  // 1. The larger shares go to those that have the most already.
  const counts = totalsOf(from, parallelism, () => 1);
  const surplus = new Map(from.map((subtask) => [subtask, Infinity])); // A subtask that goes gives up all.
  for (const [rank, subtask] of [...counts.keys()].sort((a, b) => counts[b]! - counts[a]!).entries())
    surplus.set(subtask, counts[subtask]! - Math.ceil((from.length - rank) / parallelism));
  const needOf = (subtask: number | undefined): number => -(surplus.get(subtask!) ?? 0);
  const cellStarts = new Set(split({ start: 0, end: from.length }, DEFAULT_CELLS).map(({ start }) => start));

  // 2. Each step hands over one end of a run, the one that leaves the fewest runs. Then it is best that the next
  //    step can go on from there, that no cell is cut, since a whole one moves as files, and that short runs go.
  const owners = [...from];
  for (let neediest; needOf((neediest = leastBy([...counts.keys()], (subtask) => -needOf(subtask)))) > 0;) {
    const steps = runsOf(owners)
      .filter(({ subtask }) => needOf(subtask) < 0)
      .flatMap((run) =>
        [run.start - 1, run.end].map((beside) => {
          const to = needOf(owners[beside]) > 0 ? owners[beside]! : neediest;
          const width = Math.min(widthOf(run), -needOf(run.subtask), needOf(to));
          const start = beside < run.start ? run.start : run.end - width;
          const joined = [start - 1, start + width].filter((group) => owners[group] === to).length;
          const runsAdded = (width < widthOf(run) ? 1 : 0) - joined;
          const isDeadEnd = !(needOf(owners[beside]) < 0 && width < needOf(to));
          const cutsCell = !cellStarts.has(start) || !cellStarts.has((start + width) % from.length);
          const cost =
            8 * runsAdded + 4 * Number(isDeadEnd) + 2 * Number(cutsCell) + widthOf(run) / from.length;
          return { from: run.subtask, to, start, width, cost };
        }),
      );
    const { from: giver, to, start, width } = leastBy(steps, ({ cost }) => cost);
    owners.fill(to, start, start + width);
    surplus.set(giver, -needOf(giver) - width).set(to, width - needOf(to));
  }
  return owners;
}

function runsOf(owners: Assignment): Run[] {
  const runs: Run[] = [];
  for (let start = 0, end = 1; start < owners.length; start = end++) {
    while (owners[end] === owners[start]) end++;
    runs.push({ start, end, subtask: owners[start]! });
  }
  return runs;
}

/** Relieves the busiest subtasks for as long as that helps, so asking again moves nothing. */
function followLoad(owners: number[], parallelism: number, load: readonly number[]): number[] {
  const mean = load.reduce((sum, each) => sum + each, 0) / parallelism;
  const hottest = load.reduce((most, each) => Math.max(most, each));
  const limits = [INTENDED_LOAD, TOLERATED_LOAD].map((factor) => Math.max(factor * mean, hottest));
  const overloadOf = (assignment: Assignment): number =>
    totalsOf(assignment, parallelism, (group) => load[group]!).reduce(
      (sum, total) => sum + Math.max(0, total - limits[1]!) ** 2,
      0,
    );
  if (overloadOf(owners) === 0) return owners;
  const best = leastBy(
    limits.map((limit) => relieve([...owners], parallelism, load, limit)),
    overloadOf,
  );
  return overloadOf(best) < overloadOf(owners) ? followLoad(best, parallelism, load) : owners;
}

/** Moves key groups off each subtask whose load is over the limit, as few as it can find. */
function relieve(owners: number[], parallelism: number, load: readonly number[], limit: number): number[] {
  const subtasks = Array.from({ length: parallelism }, (_, subtask) => subtask);
  const lightestFirst = [...load.keys()]
    .filter((group) => load[group]! > 0)
    .sort((a, b) => load[a]! - load[b]!);
  for (const stuck = new Set<number>(); ;) {
    const totals = totalsOf(owners, parallelism, (group) => load[group]!);
    const giver = subtasks.find((subtask) => totals[subtask]! > limit && !stuck.has(subtask));
    if (giver === undefined) return owners;
    const own = lightestFirst.filter((group) => owners[group] === giver);

    // The idlest subtask takes the lightest group that is enough, or else the heaviest that it has room for.
    const idlest = leastBy(subtasks, (subtask) => totals[subtask]!);
    const fitting = own.filter((group) => totals[idlest]! + load[group]! <= limit);
    const group = fitting.find((group) => totals[giver]! - load[group]! <= limit) ?? fitting.at(-1);
    if (group !== undefined) {
      owners[group] = idlest;
      continue;
    }
    // If none fits, the lightest goes to a subtask that can make room by giving up still lighter ones.
    const weight = load[own[0]!]!;
    const kept = totalsOf(owners, parallelism, (group) => (load[group]! < weight ? 0 : load[group]!));
    const taker = leastBy(subtasks, (subtask) => kept[subtask]!);
    if (kept[taker]! + weight <= limit) owners[own[0]!] = taker;
    else stuck.add(giver);
  }
}

function totalsOf(owners: Assignment, parallelism: number, weightOf: (group: number) => number): number[] {
  const totals = Array.from({ length: parallelism }, () => 0);
  for (const [group, subtask] of owners.entries())
    if (subtask < parallelism) totals[subtask]! += weightOf(group);
  return totals;
}

/** The first of the items that cost least. */
function leastBy<T>(items: readonly T[], costOf: (item: T) => number): T {
  return items.reduce((least, item) => (costOf(item) < costOf(least) ? item : least));
}
