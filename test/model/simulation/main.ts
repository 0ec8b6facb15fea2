// The simulation's own process. Its arguments are the first seed, the number of schedules, and `mount` if it
// may mount file systems. It prints an Outcome as a line of JSON after each seed.
import { subscribe } from 'node:diagnostics_channel';
import { rm } from 'node:fs/promises';
import { inspect } from 'node:util';
import { scratchDir } from '../../support/scratch-dir.js';
import { History } from './history.js';
import type { Outcome } from './simulate.js';

const SCHEDULES_PER_SEED = 10;
/** Histories in flight. Each spends much of its time waiting for RocksDB's threads. */
const LANES = 4;
/** A seed takes a few seconds. */
const HUNG_MS = 100_000;

let [nextSeed, left] = process.argv.slice(2).map(Number) as [number, number];
const canMount = process.argv[4] === 'mount';
const outcome: Outcome = { done: 0, cpuSeconds: 0, counts: {}, failures: [] };

subscribe('keygroups:background-error', (message) => {
  const { error } = message as { error: { code: string } };
  if (error.code === 'INTERNAL') outcome.failures.push(`In the background: ${inspect(message)}`);
});

subscribe('keygroups:rebuild', (message) => {
  const event = `rebuilt (${(message as { reason: string }).reason})`;
  outcome.counts[event] = (outcome.counts[event] ?? 0) + 1;
});

function giveUp(history: History): void {
  outcome.failures.push(history.account('a promise never settled'));
  process.stdout.write(`${JSON.stringify(outcome)}\n`, () => process.exit(1));
}

async function lane(): Promise<void> {
  while (left > 0) {
    const [seed, length, root] = [nextSeed++, Math.min(left, SCHEDULES_PER_SEED), scratchDir()];
    left -= length;
    const history = new History(seed, root, canMount, outcome.counts);
    const watchdog = setTimeout(() => giveUp(history), HUNG_MS);
    const failure = await history.run(length);
    clearTimeout(watchdog);
    if (failure) outcome.failures.push(failure);
    await rm(root, { recursive: true });
    const { user, system } = process.cpuUsage();
    outcome.cpuSeconds = Math.round((user + system) / 1e6);
    outcome.done += length;
    console.log(JSON.stringify(outcome));
  }
}

await Promise.all(Array.from({ length: LANES }, lane));
