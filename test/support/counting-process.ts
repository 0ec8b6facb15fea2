import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';

export interface CountingJob {
  store: string;
  dir: string;
  parallelism?: number;
  /** Default: no end. */
  checkpoints?: number;
  /** Restores lazily, and lets the files arrive after this many checkpoints. */
  arriveAfter?: number;
  /** Rebuilds its shards all the time. */
  rebuilds?: boolean;
  /** Starts from the checkpoint's assignment, and scatters its key groups anew at every other checkpoint. */
  rescales?: boolean;
  /** What it does after them. Before it hangs, it says `hanging`. */
  ending?: 'exit' | 'hang in upload' | 'flush and hang';
}

export interface JobEvent {
  event: string;
  /** Of `restored` and `committed`. */
  offset?: number;
  /** Of `restored`. */
  bytesDownloaded?: number;
}

/**
 * Runs counting-job.js in a process of its own, and sends it SIGKILL at the first event that `killAt`
 * accepts. Rejects if it fails by itself, as it does when it restores a wrong count.
 */
export async function runCountingJob(
  job: CountingJob,
  killAt: (event: JobEvent, index: number) => boolean | Promise<boolean> = ({ event }) => event === 'hanging',
): Promise<JobEvent[]> {
  // npm and vitest both run from the package's root, whether or not this file was compiled.
  const child = spawn(process.execPath, ['test/support/counting-job.js', JSON.stringify(job)]);
  const closed = once(child, 'close');
  let stderr = '';
  child.stderr.on('data', (text: Buffer) => (stderr += String(text)));
  const events: JobEvent[] = [];
  try {
    for await (const line of createInterface(child.stdout)) {
      events.push(JSON.parse(line) as JobEvent);
      if (!child.killed && (await killAt(events.at(-1)!, events.length - 1))) child.kill('SIGKILL');
    }
  } catch (error) {
    child.kill('SIGKILL');
    throw error;
  }
  const [status] = (await closed) as [number | null];
  if (status !== 0 && !(status === null && child.killed))
    throw new Error(`The counting job failed: ${stderr}`);
  return events;
}
