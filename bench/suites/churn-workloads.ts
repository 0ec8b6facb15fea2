// Workloads whose live state stays small while rows pass through it. Each checks what it reads.
import { equal } from 'node:assert/strict';
import type { Backend } from 'keygroups';
import { xorshift32 } from '../workload.js';

export type ChurnWorkload = (
  backend: Backend,
  name: string,
) => {
  /** Adds the row with this number, and removes those whose turn has come. */
  readonly pass: (row: number) => void;
  /** What is timed, if that is not `pass`. */
  readonly probe?: () => void;
};

const rising = (row: number): number => row;
/** Like ids or hashes: new fields land among the deleted ones. */
const scattered = (row: number): number => xorshift32(row + 1) >>> 0;

function countOf(items: Iterable<unknown>): number {
  let count = 0;
  for (const _ of items) count++;
  return count;
}

/** Takes the first or last field of a map for each one that it adds. */
function queue(
  keys: number,
  length: number,
  range: { start?: number; reverse?: boolean } = {},
): ChurnWorkload {
  return (backend, name) => {
    const map = backend.map<number, number>(name);
    for (let row = -keys * length; row < 0; row++) map.set((row + keys * length) % keys, row, row);
    return {
      pass(row) {
        map.set(row % keys, row, row);
        const [entry] = map.entries(row % keys, range);
        equal(entry![1], range.reverse ? row : row - keys * length);
        map.delete(row % keys, entry![0]);
      },
    };
  };
}

function mapWindow(size: number, fieldOf: (row: number) => number): ChurnWorkload {
  return (backend, name) => {
    const map = backend.map<number, number>(name);
    return {
      pass(row) {
        map.set('key', fieldOf(row), row);
        if ((row + 1) % size > 0) return;
        equal(countOf(map.entries('key')), size);
        map.clear('key');
      },
    };
  };
}

function listWindow(size: number): ChurnWorkload {
  return (backend, name) => {
    const list = backend.list<number>(name);
    return {
      pass(row) {
        list.push('key', row);
        if ((row + 1) % size > 0) return;
        equal(countOf(list.values('key')), size);
        list.clear('key');
      },
    };
  };
}

/** Every row sets a timer that fires soon, and replaces a distant one that never does. */
const timers: ChurnWorkload = (backend, name) => {
  const state = backend.timers<number>(name);
  return {
    pass(row) {
      state.set(row, row + 100);
      state.delete(-1 - (row % 100), 1e12 + row - 100);
      state.set(-1 - (row % 100), 1e12 + row);
      equal(countOf(state.due(row)), row < 100 ? 0 : 1);
    },
  };
};

const expiring: ChurnWorkload = (backend, name) => {
  const state = backend.value<number>(name, { ttlMs: 500 });
  return { pass: (row) => state.set(row, row) };
};

/** Scans a state of 100 keys, while 100 others live in the state next to it or in the same one. */
function scanOf(scanned: 'settings' | 'traffic'): ChurnWorkload {
  return (backend, name) => {
    const churning = backend.value<number>(`${name}-traffic`);
    for (let row = -100; row < 0; row++) {
      backend.value(`${name}-settings`).set(row, row);
      churning.set(row, row);
    }
    return {
      pass(row) {
        churning.set(row, row);
        churning.delete(row - 100);
      },
      probe: () => equal(countOf(backend.value(`${name}-${scanned}`).entries()), 100),
    };
  };
}

export const CHURN_WORKLOADS: Record<string, ChurnWorkload> = {
  queue: queue(1, 10),
  'ranged-queue': queue(1, 10, { start: -100 }),
  'long-queue': queue(1, 10_000),
  'many-queues': queue(1000, 10),
  stack: queue(1, 1000, { reverse: true }),
  'map-window': mapWindow(10, rising),
  'scattered-window': mapWindow(10, scattered),
  'large-scattered-window': mapWindow(1000, scattered),
  'list-window': listWindow(10),
  'large-list-window': listWindow(1000),
  timers,
  expiring,
  'scan-beside-churn': scanOf('settings'),
  'scan-of-churn': scanOf('traffic'),
};
