// The simulation's own process. Its arguments are the first seed, the number of schedules, and `mount` if it
// may mount file systems. It prints an Outcome as a line of JSON after each seed.
import { subscribe } from 'node:diagnostics_channel';
import { rm } from 'node:fs/promises';
import { inspect } from 'node:util';
import { scratchDir } from '../support/scratch-dir.js';
import { History } from './history.js';
import type { Outcome } from './simulate.js';

const SCHEDULES_PER_SEED = 10;
/** Histories in flight. Each spends much of its time waiting for RocksDB's threads. */
const LANES = 4;

let [nextSeed, left] = process.argv.slice(2).map(Number) as [number, number];
const canMount = process.argv[4] === 'mount';
const outcome: Outcome = { done: 0, cpuSeconds: 0, counts: {}, failures: [] };

subscribe('keygroups:background-error', (message) => {
  const { error } = message as { error: { code: string } };
  if (error.code === 'INTERNAL') outcome.failures.push(`In the background: ${inspect(message)}`);
});

async function lane(): Promise<void> {
  while (left > 0) {
    const [seed, length, root] = [nextSeed++, Math.min(left, SCHEDULES_PER_SEED), scratchDir()];
    left -= length;
    const failure = await new History(seed, root, canMount, outcome.counts).run(length);
    if (failure) outcome.failures.push(failure);
    await rm(root, { recursive: true });
    const { user, system } = process.cpuUsage();
    outcome.cpuSeconds = Math.round((user + system) / 1e6);
    outcome.done += length;
    console.log(JSON.stringify(outcome));
  }
}

await Promise.all(Array.from({ length: LANES }, lane));
