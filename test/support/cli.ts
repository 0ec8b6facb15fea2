import { type ChildProcessWithoutNullStreams, spawn } from 'node:child_process';
import { readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { PassThrough, Readable } from 'node:stream';
import { text } from 'node:stream/consumers';
import { fileURLToPath } from 'node:url';
import { expect, onTestFinished } from 'vitest';
import {
  type Backend,
  type BackendOptions,
  type Checkpoint,
  type Job,
  type JobOptions,
  openBackend,
  openJob,
} from 'keygroups';
import { run } from '../../src/cli/program.js';
import { type Streams, Terminal } from '../../src/cli/terminal.js';
import { parseCheckpoint } from '../../src/format/checkpoint.js';
import { objectsOf } from '../../src/format/handle.js';
import { tempDir } from './temp-dir.js';

/** The compiled command, which `npm test` builds first. */
export const MAIN: string = fileURLToPath(new URL('../../dist/src/cli/main.js', import.meta.url));

export interface Outcome {
  code: number | null;
  stdout: string;
  stderr: string;
}

export interface RunOptions {
  cwd?: string;
  env?: Record<string, string>;
}

/** It sees none of the environment's AWS settings, only those in `env`. */
export function startProcess(
  command: string,
  args: string[],
  { cwd, env }: RunOptions = {},
): {
  child: ChildProcessWithoutNullStreams;
  outcome: Promise<Outcome>;
} {
  const base = { PATH: process.env.PATH, TERM: 'xterm', AWS_EC2_METADATA_DISABLED: 'true' };
  const child = spawn(command, args, { cwd, env: { ...base, ...env } });
  onTestFinished(() => void child.kill('SIGKILL'));
  const output = { stdout: '', stderr: '' };
  child.stdout.setEncoding('utf8').on('data', (text: string) => (output.stdout += text));
  child.stderr.setEncoding('utf8').on('data', (text: string) => (output.stderr += text));
  const outcome = new Promise<Outcome>((resolve, reject) => {
    child.on('error', reject).on('close', (code) => resolve({ code, ...output }));
  });
  return { child, outcome };
}

/** Runs the command in this process, which is much quicker, unless it needs a folder or environment of its own. */
export async function keygroups(
  args: string[],
  options?: RunOptions,
  input: string | Buffer = '',
): Promise<Outcome> {
  if (options) {
    const { child, outcome } = startProcess(process.execPath, [MAIN, ...args], options);
    child.stdin.on('error', () => {}).end(input);
    return outcome;
  }
  const [stdout, stderr] = [new PassThrough(), new PassThrough()];
  const texts = Promise.all([text(stdout), text(stderr)]);
  const { signal } = new AbortController();
  const stdin = Readable.from([Buffer.from(input)]);
  const terminal = new Terminal(signal, { stdin, stdout, stderr } as unknown as Streams);
  await run(args, terminal);
  stdout.end();
  stderr.end();
  const [out, err] = await texts;
  return { code: terminal.exitCode, stdout: out, stderr: err };
}

/** The result of a command that has to succeed. */
export async function json(args: string[], options?: RunOptions): Promise<any> {
  const outcome = await keygroups([...args, '--json'], options);
  expect(outcome.code, outcome.stderr).toBe(0);
  return JSON.parse(outcome.stdout);
}

export function parseLines(text: string): any[] {
  return text
    .split('\n')
    .slice(0, -1)
    .map((line) => JSON.parse(line));
}

export function expectFailure(outcome: Outcome, code: number, message: RegExp | string): void {
  expect(outcome.stderr).toMatch(message);
  expect(outcome.stderr).toMatch(/^keygroups: .+; .+\n$/);
  expect(outcome).toMatchObject({ code, stdout: '' });
}

/** A job and one backend, which stay open until the test ends. */
export async function runningJob(
  jobOptions: Partial<JobOptions> = {},
  backendOptions: Partial<BackendOptions> = {},
): Promise<{ store: string; job: Job; backend: Backend }> {
  const store = join(tempDir(), 'store');
  const job = await openJob({ store, ...jobOptions });
  onTestFinished(() => job.close());
  return { store, job, backend: await testBackend({ store: jobOptions.store ?? store, ...backendOptions }) };
}

export async function testBackend(options: Omit<BackendOptions, 'dir'>): Promise<Backend> {
  const backend = await openBackend({ dir: tempDir(), shards: 2, ...options });
  onTestFinished(() => backend.close());
  return backend;
}

/** Three checkpoints, in which `clicks` holds 1, 2 and 3 for ada. Each shares the objects of those before it. */
export async function threeCheckpoints(
  jobOptions: Partial<JobOptions> = {},
): Promise<{ store: string; job: Job; backend: Backend; checkpoints: Checkpoint[]; ids: number[] }> {
  const running = await runningJob(jobOptions);
  const checkpoints: Checkpoint[] = [];
  for (const round of [1, 2, 3]) {
    running.backend.value('clicks').set('ada', round);
    checkpoints.push(
      await running.job.checkpoint([running.backend], { offsets: { 'events/0': `${round}` } }),
    );
  }
  await running.job.collect();
  return { ...running, checkpoints, ids: checkpoints.map(({ id }) => id) };
}

/** The objects that were uploaded for a checkpoint. */
export function uploadsOf(checkpoint: Checkpoint): string[] {
  const names = [...objectsOf(parseCheckpoint(checkpoint).handles).keys()];
  return names.filter((name) => name.includes(`${checkpoint.id}-`));
}

export function flipByte(path: string): void {
  const bytes = readFileSync(path);
  bytes[bytes.length - 5]! ^= 1;
  writeFileSync(path, bytes);
}

/** Every entry under a folder, with the time that it last changed. */
export function contentsOf(folder: string): [string, number][] {
  const names = readdirSync(folder, { recursive: true }) as string[];
  return names.sort().map((name) => [name, statSync(join(folder, name)).mtimeMs]);
}
