import { isDeepStrictEqual } from 'node:util';
import { type Place, runCommand } from '../runtime/command.js';
import { runJob } from '../runtime/coordinator.js';
import { count, size } from '../runtime/report.js';
import type { Counter } from './counter.js';
import { inspect, samplePaths, type TextFile } from './input.js';
import { plainCount } from './plain-count.js';
import { WordSource } from './source.js';

const USAGE = `Usage: npm start -- [--store <location>] [file…]

Counts the words in text files with 2, then 4, then 3 processes, and changes their number while the words
flow. The processes are also killed twice, and resume from the latest checkpoint. The result is compared
with a plain in-memory count. Files are UTF-8, or UTF-16 with a byte order mark. Without any, it reads a
few MB of documentation from node_modules.`;

const INTRODUCTION = `
The job has one step, named "count", which keeps each word's count on disk, as state. Words are hashed into
128 key groups, and each process owns some of them. A checkpoint saves all the counts together with the
position in the input, and uploads only what the last one lacked. We add and remove processes while the job
runs, and kill all of them twice. The first digit of a checkpoint's id says which start it belongs to.`;

/** Positions are percentages of the input. */
type Step =
  | { readonly checkpointAt: number }
  | { readonly rescaleTo: number; readonly barrierAt: number; readonly doneBy: number }
  | { readonly killAt: number };

/** One run of the job. */
interface Life {
  readonly parallelism: number;
  readonly steps: Step[];
  readonly lazy?: boolean;
  /** Printed before the lines that it explains. */
  readonly explanation: string;
}

const LIVES: Life[] = [
  {
    parallelism: 2,
    steps: [
      { checkpointAt: 10 },
      { rescaleTo: 4, barrierAt: 20, doneBy: 30 },
      { checkpointAt: 35 },
      { killAt: 40 },
    ],
    explanation: `Scaling out in place. Two more processes download their key groups while the job goes on, and take them
over at a checkpoint. Only the words (records) of the groups that move have to wait.`,
  },
  {
    parallelism: 4,
    steps: [{ checkpointAt: 50 }, { rescaleTo: 3, barrierAt: 60, doneBy: 70 }, { killAt: 75 }],
    explanation: `The checkpoint says who owned what, so each process finds its files on its own disk. Then we scale in, in
place, and kill the job before it has taken another checkpoint.`,
  },
  {
    parallelism: 3,
    steps: [{ checkpointAt: 85 }, { checkpointAt: 100 }],
    lazy: true,
    explanation: `A restart can rescale too: this checkpoint was taken by 4 processes. The restart is lazy, so each process
starts before it has its files, fetches the blocks that it reads, and downloads the rest in the background.`,
  },
];

const COUNTER = new URL('counter.js', import.meta.url);

/** Resolves to the counts, unless this life ends in a kill. */
function live(place: Place, files: TextFile[], life: Life): Promise<[string, number][]> {
  const { parallelism, steps, lazy, explanation } = life;
  return runJob(place, ['count'], console.log, async (job) => {
    const source = new WordSource(files, job.restored?.offsets);
    const total = sizeOf(files);
    const position = (): string => `${total ? Math.round((100 * source.bytesRead) / total) : 100}%`;
    const start = job.restored
      ? `resuming from checkpoint ${job.restored.id} at ${position()} of the input`
      : 'starting empty';
    console.log(`\nParallelism ${parallelism}: ${parallelism} processes, ${start}`);
    console.log(explanation);
    const counters = await job.start<Counter>('count', COUNTER, parallelism, { lazy });

    async function countTo(percent: number): Promise<void> {
      for await (const words of source.readTo(Math.ceil((total * percent) / 100))) {
        await counters.send(
          words,
          (word) => word,
          (counter, batch) => counter.call('add', batch),
        );
      }
    }

    for (const step of steps) {
      if ('checkpointAt' in step) {
        await countTo(step.checkpointAt);
        await job.checkpoint(source.offsets, position());
      } else if ('rescaleTo' in step) {
        const [next] = await Promise.all([job.prepare(counters, step.rescaleTo), countTo(step.barrierAt)]);
        await Promise.all([job.rescale(counters, next, source.offsets, position()), countTo(step.doneBy)]);
      } else {
        await countTo(step.killAt);
        await job.kill();
        console.log(
          `  killed with SIGKILL at ${position()}; the words since the checkpoint will be read again`,
        );
        return [];
      }
    }
    return (await Promise.all(counters.subtasks.map((counter) => counter.call('counts')))).flat();
  });
}

function sizeOf(files: TextFile[]): number {
  return files.reduce((sum, file) => sum + file.bytes, 0);
}

async function run(place: Place, paths: string[]): Promise<void> {
  const files: TextFile[] = [];
  for (const path of paths.length > 0 ? paths : await samplePaths()) files.push(await inspect(path));
  const what = paths.length > 0 ? '' : " of Node's and S3's API documentation";
  console.log(`Counting the words in ${count(files.length, 'file')}${what} (${size(sizeOf(files))})`);
  console.log(INTRODUCTION);
  const expected = await plainCount(files, place.signal);

  let counts: [string, number][] = [];
  for (const life of LIVES) counts = await live(place, files, life);

  if (counts.length !== expected.size || !isDeepStrictEqual(new Map(counts), expected)) {
    throw new Error('The counts differ from a plain in-memory count. Did a file change during the run?');
  }
  counts.sort(([a, m], [b, n]) => n - m || (a < b ? -1 : 1));
  const top = counts.slice(0, 5).map(([word, times]) => `${word} ${times.toLocaleString('en-US')}`);
  const words = counts.reduce((sum, [, times]) => sum + times, 0);
  console.log('\nThrough the rescales and the kills, no word was lost and none was counted twice.');
  console.log(`Most frequent: ${top.join(', ') || 'none'}`);
  console.log(
    `OK: the counts match a plain in-memory count (${count(words, 'word')}, ${count(counts.length, 'key')})`,
  );
}

await runCommand({ name: 'word-count', usage: USAGE, takesFiles: true, run });
