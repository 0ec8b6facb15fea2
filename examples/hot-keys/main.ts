import { join } from 'node:path';
import { setImmediate } from 'node:timers/promises';
import { isDeepStrictEqual } from 'node:util';
import {
  assign,
  type Assignment,
  type Checkpoint,
  openBackend,
  openJob,
  rangesOf,
  subtaskOf,
} from 'keygroups';
import { type Place, runCommand } from '../runtime/command.js';
import { count } from '../runtime/report.js';

const USAGE = `Usage: npm run example:hot-keys -- [--store <location>]

Counts the views of products with 4 subtasks, one of which has all the popular ones. The job measures its
load and moves a few key groups away from that subtask, while it goes on counting.`;

const PARALLELISM = 4;
const FIRST = assign({ parallelism: PARALLELISM });
const PRODUCTS = Array.from({ length: 5000 }, (_, index) => `product-${index}`);
const POPULAR = PRODUCTS.filter((product) => subtaskOf(product, FIRST) === 0).slice(0, 12);
const BATCH_VIEWS = 500;
const MEASURED_BATCHES = 100;

/** Every other view is of a popular product. */
function viewAt(offset: number): string {
  const products = offset % 2 === 0 ? POPULAR : PRODUCTS;
  return products[Math.floor(offset / 2) % products.length]!;
}

const sum = (numbers: number[]): number => numbers.reduce((total, each) => total + each, 0);

async function run({ store, tempDir, signal }: Place): Promise<void> {
  const job = await openJob({ store, signal });
  const backends = await Promise.all(
    Array.from({ length: PARALLELISM }, (_, index) =>
      openBackend({ store, dir: join(tempDir, `subtask-${index}`), range: rangesOf(index, FIRST) }),
    ),
  );
  const views = backends.map((backend) => backend.value<number>('views'));
  let assignment: Assignment = FIRST;
  let next = assignment;
  let offset = 0;
  const held: string[] = [];

  /** A product's views wait only while its key group is on its way to another subtask. */
  function handle(product: string): void {
    const owner = subtaskOf(product, assignment);
    if (owner === subtaskOf(product, next)) views[owner]!.update(product, (times = 0) => times + 1);
    else held.push(product);
  }

  async function readBatch(): Promise<void> {
    for (let read = 0; read < BATCH_VIEWS; read++) handle(viewAt(offset++));
    await Promise.all(backends.map((backend) => backend.drain()));
    await setImmediate(undefined, { signal });
  }

  async function readDuring(work: Promise<unknown>): Promise<void> {
    const settled = new AbortController();
    const reading = async (): Promise<void> => {
      while (!settled.signal.aborted) await readBatch();
    };
    await Promise.all([work.finally(() => settled.abort()), reading()]);
  }

  /** `load()` counts from the opening, so the recent load is the difference of two readings. */
  async function measure(when: string): Promise<number[]> {
    const before = backends.map((backend) => backend.load());
    for (let batch = 0; batch < MEASURED_BATCHES; batch++) await readBatch();
    const loads = backends.map((backend, at) =>
      backend.load().map((total, group) => total - before[at]![group]!),
    );
    const totals = loads.map(sum);
    console.log(`Share of the load ${when}`);
    for (const [index, total] of totals.entries()) {
      const percent = Math.round((100 * total) / sum(totals));
      console.log(`  subtask ${index} ${String(percent).padStart(3)}% ${'█'.repeat(percent)}`);
    }
    return assignment.map((_, group) => sum(loads.map((load) => load[group]!)));
  }

  // 1. Find an assignment that suits the load.
  const load = await measure('with even ranges');
  const balanced = assign({ parallelism: PARALLELISM, from: assignment, load });

  // 2. The new owners download their key groups from a checkpoint.
  const checkpoint = (): Promise<Checkpoint> =>
    job.checkpoint(backends, { offsets: { views: String(offset) } });
  await readDuring(checkpoint());
  await readDuring(
    Promise.all(backends.map((backend, at) => backend.prepare({ range: rangesOf(at, balanced) }))),
  );

  // 3. They take them over at the next one.
  const [from, barrier] = [checkpoint(), offset];
  next = balanced;
  await readDuring(
    Promise.all(backends.map((backend, at) => backend.rescale({ range: rangesOf(at, next), from }))),
  );
  const moved = next.filter((owner, group) => owner !== assignment[group]).length;
  console.log(
    `\nMoved ${moved} of ${next.length} key groups. Of ${count(offset - barrier, 'view')} meanwhile, ${held.length.toLocaleString('en-US')} waited.\n`,
  );
  assignment = next;
  for (const product of held.splice(0)) handle(product);
  await measure('afterwards');

  const expected = new Map<string, number>();
  for (let at = 0; at < offset; at++) expected.set(viewAt(at), (expected.get(viewAt(at)) ?? 0) + 1);
  if (!isDeepStrictEqual(new Map(views.flatMap((state) => [...state.entries()])), expected))
    throw new Error('The counts differ from a plain in-memory count');
  console.log(`\nOK: the counts match a plain in-memory count (${count(offset, 'view')})`);
  await Promise.all([...backends, job].map((each) => each.close()));
}

await runCommand({ name: 'hot-keys', usage: USAGE, takesFiles: false, run });
