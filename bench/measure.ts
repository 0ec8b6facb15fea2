import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, mkdtempSync, rmSync } from 'node:fs';
import { cpus, totalmem } from 'node:os';
import { join } from 'node:path';
import { monitorEventLoopDelay } from 'node:perf_hooks';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { setTimeout } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import type { Backend, Checkpoint, Job } from 'keygroups';

export const MiB = 2 ** 20;

export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1]! + sorted[sorted.length >> 1]!) / 2;
}

export function mean(values: readonly number[]): number {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}

export async function timed(work: () => unknown): Promise<number> {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

/** `syncMs` is the pause at the barrier. `asyncMs` is the upload and the commit. */
export async function timedCheckpoint(
  job: Job,
  backends: readonly Backend[],
): Promise<{ syncMs: number; asyncMs: number; checkpoint: Checkpoint }> {
  const start = performance.now();
  const committed = job.checkpoint(backends);
  const syncMs = performance.now() - start;
  const checkpoint = await committed;
  return { syncMs, asyncMs: performance.now() - start - syncMs, checkpoint };
}

/** The longest that the event loop was held while `work` ran, in milliseconds. */
export async function longestDelay(work: () => Promise<unknown>): Promise<number> {
  const histogram = monitorEventLoopDelay({ resolution: 1 });
  histogram.enable();
  await setTimeout(5); // It measures from its first tick to its last.
  await work();
  await setTimeout(5);
  histogram.disable();
  return histogram.max / 1e6;
}

/** The most memory that this process has had resident, in MiB. */
export function peakResidentMiB(): number {
  return process.resourceUsage().maxRSS / 1024;
}

export function hardware(): string {
  const cores = cpus();
  return `${cores.length} cores of ${cores[0]?.model}, ${Math.round(totalmem() / 2 ** 30)} GiB, Node ${process.version}`;
}

export function progress(message: string): void {
  process.stderr.write(`${message}\n`);
}

const children = new Set<ChildProcess>();
const cleanUps = new Set<() => Promise<void>>();

/** Has Ctrl-C run `cleanUp` before the process ends. Returns a function that runs it now instead. */
export function beforeInterrupt(cleanUp: () => Promise<void>): () => Promise<void> {
  cleanUps.add(cleanUp);
  return () => cleanUp().finally(() => cleanUps.delete(cleanUp));
}

async function interrupt(exitCode: number): Promise<void> {
  process.exitCode = exitCode;
  await Promise.allSettled([...cleanUps].map((cleanUp) => cleanUp()));
  process.exit();
}

/** A new folder that is removed when the process ends, on Ctrl-C too. */
export function scratchFolder(parent: string): string {
  mkdirSync(parent, { recursive: true });
  const scratch = mkdtempSync(join(parent, 'keygroups-bench-'));
  process.on('SIGINT', () => void interrupt(130));
  process.on('SIGTERM', () => void interrupt(143));
  process.once('exit', () => {
    for (const child of children) child.kill('SIGKILL');
    rmSync(scratch, { recursive: true, force: true, maxRetries: 5 });
  });
  return scratch;
}

/** Starts a program that does not outlive the scratch folder. */
export function start(
  command: string,
  args: readonly string[],
  input: Iterable<string> = [],
): ChildProcess & { stdout: NodeJS.ReadableStream } {
  const child = spawn(command, args, { stdio: ['pipe', 'pipe', 'inherit'] });
  pipeline(input, child.stdin).catch(() => {}); // A child that stops reading says why by itself.
  children.add(child);
  return child.once('exit', () => children.delete(child));
}

/** Runs a program that prints one JSON value. */
export async function runForJson<T>(command: string, args: readonly string[]): Promise<T> {
  const child = start(command, args);
  const [output, [status]] = await Promise.all([text(child.stdout), once(child, 'close')]);
  if (status !== 0) throw new Error(`${command} failed; its own message is above`);
  return JSON.parse(output) as T;
}

/** Calls a module's export in a new process, which has its own peak memory and a cold compiler. */
export function inNewProcess<T>(module: string, name: string, argument: unknown): Promise<T> {
  const runner = fileURLToPath(new URL('child.js', import.meta.url));
  return runForJson(process.execPath, [runner, module, name, JSON.stringify(argument)]);
}
