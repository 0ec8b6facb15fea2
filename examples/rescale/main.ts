// Counts clicks by user in 2, then 3, then 2 processes, without stopping. Arguments: a store, and a local directory.
import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import type { Checkpoint, Handle, Ranges } from 'keygroups';
import { assign, assignmentOf, openBackend, openJob, rangesOf, subtaskOf } from 'keygroups';

const [store, dir, ranges] = process.argv.slice(2) as [string, string, string?];
if (!dir) throw new Error('Give a store, such as s3://bucket/prefix, and a local directory');
await (ranges ? subtask(JSON.parse(ranges) as Ranges) : coordinator());

async function subtask(range: Ranges): Promise<void> {
  process.on('disconnect', () => process.exit());
  const backend = await openBackend({ store, dir, range });
  const clicks = backend.value<number>('clicks');
  let moved: Promise<unknown>;
  let onCommit: (checkpoint: Checkpoint) => void;
  const methods: Record<string, (...args: never[]) => unknown> = {
    total: () => [...clicks.entries()].reduce((sum, [, count]) => sum + count, 0),
    prepare: (range: Ranges) => backend.prepare({ range }),
    barrier(checkpointId: number, offset: number, range: Ranges) {
      const handle = backend.snapshot({ checkpointId, offsets: { clicks: String(offset) } });
      moved = backend.rescale({ range, from: new Promise((resolve) => (onCommit = resolve)) });
      return handle;
    },
    async committed(checkpoint: Checkpoint) {
      onCommit(checkpoint);
      await moved;
    },
  };
  // A message is a click or a call. They arrive in order, so a snapshot has exactly the clicks before its barrier.
  process.on('message', (message: string | [string, ...never[]]) => {
    if (typeof message === 'string') return void clicks.update(message, (count = 0) => count + 1);
    const [name, ...args] = message;
    void Promise.resolve(methods[name]!(...args)).then((result) => process.send!([result]));
  });
  process.send!([]);
}

async function coordinator(): Promise<void> {
  const job = await openJob({ store });
  const latest = await job.latest();
  let offset = Number(latest?.offsets.clicks ?? 0);
  let assignment = assign({ parallelism: 2, from: latest && assignmentOf(latest) });
  let next = assignment;
  const children: ChildProcess[] = [];
  const held: string[] = [];

  const reply = async <T>(child: ChildProcess): Promise<T> => (await once(child, 'message'))[0][0] as T;
  function callAll<T>(message: (index: number) => unknown[]): Promise<T[]> {
    for (const [index, child] of children.entries()) child.send(message(index));
    return Promise.all(children.map(reply<T>));
  }
  async function growTo(parallelism: number): Promise<void> {
    for (let index = children.length; index < parallelism; index++) {
      const range = JSON.stringify(rangesOf(index, assignment)); // A subtask that joins later owns nothing yet.
      const child = fork(process.argv[1]!, [store, `${dir}/${index}`, range]);
      children.push(child.on('exit', (code) => code === 0 || process.exit(1))); // Run it again to recover.
      await reply(child);
    }
  }
  function route(user: string): void {
    const owner = subtaskOf(user, assignment);
    if (owner === subtaskOf(user, next)) children[owner]!.send(user);
    else held.push(user); // Only a key group that is moving has to wait.
  }

  async function rescale(parallelism: number): Promise<void> {
    // 1. The new owners download their key groups from the latest checkpoint, if there is one.
    const planned = assign({ parallelism, from: assignment });
    await growTo(parallelism);
    await callAll((index) => ['prepare', rangesOf(index, planned)]);
    // 2. The barrier: each subtask takes a snapshot, and stops serving the groups that it loses.
    next = planned;
    const id = job.nextCheckpointId();
    const handles = await callAll<Handle>((index) => ['barrier', id, offset, rangesOf(index, next)]);
    // 3. The new owners fetch what changed since they prepared, and get the clicks that waited.
    const checkpoint = await job.commit(handles);
    await callAll(() => ['committed', checkpoint]);
    console.log(`Rescaled to ${parallelism} processes; ${held.length} clicks waited`);
    assignment = next;
    for (const user of held.splice(0)) route(user);
    for (const child of children.splice(parallelism)) child.disconnect();
  }

  await growTo(2);
  const source = setInterval(() => route(`user-${offset++ % 500}`), 1);
  for (const parallelism of [3, 2]) await rescale(parallelism);
  clearInterval(source);
  const totals = await callAll<number>(() => ['total']);
  console.log(`Sent ${offset} clicks, and counted ${totals.reduce((sum, total) => sum + total)}`);
  for (const child of children) child.disconnect();
  await job.close();
}
