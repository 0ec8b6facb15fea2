import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { tmpdir } from 'node:os';
import { createInterface } from 'node:readline';
import type { Counts } from './journal.js';

/** A user namespace lets any user mount file systems that only the child sees. */
const NAMESPACE = ['--user', '--map-root-user', '--mount'];

export interface Outcome {
  /** Schedules. */
  done: number;
  cpuSeconds: number;
  readonly counts: Counts;
  readonly failures: string[];
}

/** Where it cannot, the simulation leaves out full disks. */
export function canMount(): boolean {
  return spawnSync('unshare', [...NAMESPACE, 'mount', '-t', 'tmpfs', 'tmpfs', tmpdir()]).status === 0;
}

/** Runs this many schedules of the built code in a process of their own, ten for each seed from `firstSeed` on. */
export async function simulate(
  firstSeed: number,
  schedules: number,
  onProgress?: (soFar: Outcome) => void,
): Promise<Outcome> {
  // npm and vitest both run from the package's root.
  const node = [process.execPath, 'dist/test/model/simulation/main.js', String(firstSeed), String(schedules)];
  const mounts = canMount();
  if (!mounts) console.warn('Full disks are not simulated, because this user cannot mount a tmpfs.');
  const [command, ...args] = mounts ? ['unshare', ...NAMESPACE, ...node, 'mount'] : node;
  const child = spawn(command!, args, { stdio: ['ignore', 'pipe', 'inherit'] });
  const closed = once(child, 'close');
  let outcome: Outcome = { done: 0, cpuSeconds: 0, counts: {}, failures: [] };
  for await (const line of createInterface(child.stdout)) {
    outcome = JSON.parse(line) as Outcome;
    onProgress?.(outcome);
  }
  const [status, signal] = (await closed) as [number | null, string | null];
  if (status !== 0)
    outcome.failures.push(`It ended with ${signal ?? status} after ${outcome.done} schedules`);
  return outcome;
}
