import { isDeepStrictEqual } from 'node:util';
import { type Place, runCommand } from '../runtime/command.js';
import { runJob } from '../runtime/coordinator.js';
import { count, size } from '../runtime/report.js';
import type { Counter } from './counter.js';
import { inspect, samplePaths, type TextFile } from './input.js';
import { plainCount } from './plain-count.js';
import { WordSource } from './source.js';

const USAGE = `Usage: npm start -- [--store <location>] [file…]

Counts the words in text files with 2, then 5, then 3 processes, which are killed in between and resume
from the latest checkpoint. The result is compared with a plain in-memory count. Files are UTF-8, or
UTF-16 with a byte order mark. Without any, it reads a few MB of documentation from node_modules.`;

const INTRODUCTION = `
The job has one step, named "count", which keeps each word's count on disk, as state. Words are hashed into
128 key groups, and each process owns a range of them. A checkpoint saves all the counts together with the
position in the input, and uploads only what the last one lacked. We kill the processes twice, and restart
with a different number of them. The first digit of a checkpoint's id says which start it belongs to.`;

/** One run of the job. Positions are percentages of the input. */
interface Life {
  readonly parallelism: number;
  readonly checkpointsAt: number[];
  readonly killedAt?: number;
  readonly lazy?: boolean;
  /** Printed before the lines that it explains. */
  readonly explanation?: string;
}

const LIVES: Life[] = [
  { parallelism: 2, checkpointsAt: [15, 30], killedAt: 40 },
  {
    parallelism: 5,
    checkpointsAt: [45, 60],
    killedAt: 70,
    lazy: true,
    explanation: `Scaling out, lazily. Key groups are stored in small databases (shards). Each process starts before it has its
shards, fetches the blocks that it reads, and downloads the rest in the background.`,
  },
  {
    parallelism: 3,
    checkpointsAt: [80, 100],
    explanation: `Scaling in, eagerly. Each process first downloads the shards that are not on its disk. Where a shard is
split, it deletes the others' keys (clipped). Where small pieces meet again, it copies their keys (merged).`,
  },
];

const COUNTER = new URL('counter.js', import.meta.url);

/** Resolves to the counts, unless this life ends in a kill. */
function live(place: Place, files: TextFile[], life: Life): Promise<[string, number][]> {
  const { parallelism, checkpointsAt, killedAt, lazy, explanation } = life;
  return runJob(place, ['count'], console.log, async (job) => {
    const source = new WordSource(files, job.restored?.offsets);
    const total = sizeOf(files);
    const position = (): string => `${total ? Math.round((100 * source.bytesRead) / total) : 100}%`;
    const start = job.restored
      ? `resuming from checkpoint ${job.restored.id} at ${position()} of the input`
      : 'starting empty';
    console.log(`\nParallelism ${parallelism}: ${parallelism} processes, ${start}`);
    if (explanation) console.log(explanation);
    const counters = await job.start<Counter>('count', COUNTER, parallelism, { lazy });

    async function countTo(percent: number): Promise<number> {
      let counted = 0;
      for await (const words of source.readTo(Math.ceil((total * percent) / 100))) {
        const batches = job.route(words, (word) => word, parallelism);
        await Promise.all(counters.map((counter, index) => counter.call('add', batches[index]!)));
        counted += words.length;
      }
      return counted;
    }

    for (const percent of checkpointsAt) {
      await countTo(percent);
      await job.checkpoint(source.offsets, position());
    }
    if (killedAt === undefined)
      return (await Promise.all(counters.map((counter) => counter.call('counts')))).flat();

    const lost = await countTo(killedAt);
    await job.kill();
    console.log(
      `  killed with SIGKILL at ${position()}, ${count(lost, 'word')} after the checkpoint; those will be read again`,
    );
    return [];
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
  console.log('\nDespite the kills, no word was lost and none was counted twice.');
  console.log(`Most frequent: ${top.join(', ') || 'none'}`);
  console.log(
    `OK: the counts match a plain in-memory count (${count(words, 'word')}, ${count(counts.length, 'key')})`,
  );
}

await runCommand({ name: 'word-count', usage: USAGE, takesFiles: true, run });
