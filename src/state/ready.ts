import { setImmediate } from 'node:timers/promises';
import { describe, invalid } from '../base/errors.js';
import type { Keyspace } from '../rows/keyspace.js';
import { startingWith } from '../rows/runs.js';
import type { Key } from '../format/key-groups.js';
import type { Bounds } from '../shards/engine.js';
import type { NamedState } from './named-state.js';
import { copyScratch, StateKeys } from './stored-key.js';
import { loadTimers } from './timer-queue.js';

/** Reads per round. It bounds the memory in flight and each turn of the event loop. */
const ROUND_READS = 2048;

/** Fetches the blocks that hold these keys in each state, so that using the keys does not wait for the store. */
export async function loadKeys(
  keyspace: Keyspace,
  listed: readonly NamedState[],
  keys: Iterable<Key>,
): Promise<void> {
  if (typeof keys !== 'object' || typeof keys?.[Symbol.iterator] !== 'function' || keys instanceof Uint8Array)
    throw invalid(`ready takes an array or other iterable of keys, not ${describe(keys)}`);
  const states = keyspace.shards.isLocal() ? [] : listed;
  // Timers are stored in order of time, and the next one may belong to any key.
  const timers = states.filter(({ kind }) => kind === 'timers');
  const keyed = states.filter(({ kind }) => kind !== 'timers');
  await Promise.all([
    loadRows(keyspace, keyed, keys),
    ...timers.map((state) => loadTimers(keyspace, state.keys)),
  ]);
}

async function loadRows(
  keyspace: Keyspace,
  states: readonly NamedState[],
  keys: Iterable<Key>,
): Promise<void> {
  // This refuses a wrong key whether or not there is anything to fetch.
  const anyState = new StateKeys('', 'value', keyspace.keyGroups, keyspace.range);
  let round = { reads: 0, keys: [] as Buffer[], runs: [] as Bounds[] };
  for (const key of keys) {
    anyState.write(key);
    for (const state of states) {
      const storedKey = copyScratch(state.keys.write(key));
      if (state.kind === 'value') round.keys.push(storedKey);
      else round.runs.push(startingWith(storedKey));
    }
    if ((round.reads += Math.max(1, states.length)) < ROUND_READS) continue;
    await Promise.all([keyspace.shards.load(round), setImmediate()]);
    keyspace.assertUsable();
    round = { reads: 0, keys: [], runs: [] };
  }
  await keyspace.shards.load(round);
}
