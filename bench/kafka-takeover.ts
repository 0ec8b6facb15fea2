// How long partitions stand still when a member joins, and when one stops cleanly. Every member is a new process with
// an empty directory and default settings, and handles a steady stream of messages.
import assert from 'node:assert/strict';
import { randomBytes, randomInt, randomUUID } from 'node:crypto';
import { subscribe } from 'node:diagnostics_channel';
import { once } from 'node:events';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import kafkajs from 'kafkajs';
import { type DiagnosticEvents, openBackend, openJob } from 'keygroups';
import { clientOf, createTopic, kafka, type KafkaBench, startMember } from './kafka-setup.js';
import { median, progress, start } from './measure.js';

const PARTITIONS = [0, 1, 2, 3];
const VALUE_BYTES = 1000;
const SEND_INTERVAL_MS = 10;
/** Between two changes of the group. */
const REST_MS = 1000;

/** The longest time between two messages of a partition: of those that moved, and of those that stayed. */
interface Waits {
  movedMs: number;
  stayedMs: number;
}
export type Takeovers = Record<'join' | 'stop', Waits>;

interface Job {
  readonly bench: KafkaBench;
  readonly group: string;
  readonly topic: string;
  readonly output: string;
}

/** What a member did to a partition. The event `message` has an offset. */
interface Step {
  readonly at: number;
  readonly member: number;
  readonly partition: number;
  readonly event: string;
  readonly offset?: number;
}

const keysPerPartition = ({ stateMb }: KafkaBench): number =>
  Math.ceil((stateMb * 1e6) / VALUE_BYTES / PARTITIONS.length);

export async function measureTakeovers(bench: KafkaBench): Promise<Takeovers> {
  const job = {
    bench,
    group: randomUUID(),
    topic: await createTopic(PARTITIONS.length),
    output: await createTopic(1),
  };
  progress(`Takeover, writing ${bench.stateMb} MB of state`);
  for (const partition of PARTITIONS) await seed(job, partition);

  let owner = spawnMember(job);
  const stopSending = await keepSending(job);
  await owner.hasHandled(PARTITIONS.length);
  await sleep(REST_MS);
  const steps: Step[] = [];
  const rounds: { joinedAt: number; stoppedAt: number; endedAt: number }[] = [];
  for (let run = 1; run <= bench.runs; run++) {
    progress(`Takeover, run ${run} of ${bench.runs}`);
    const joinedAt = Date.now();
    const successor = spawnMember(job);
    await successor.hasHandled(PARTITIONS.length / 2);
    await sleep(REST_MS);
    const stoppedAt = Date.now();
    steps.push(...(await owner.stop()));
    await successor.hasHandled(PARTITIONS.length);
    await sleep(REST_MS);
    rounds.push({ joinedAt, stoppedAt, endedAt: Date.now() });
    await rm(owner.dir, { recursive: true });
    owner = successor;
  }
  steps.push(...(await owner.stop()));
  await stopSending();

  steps.sort((a, b) => a.at - b.at);
  const medians = (all: Waits[]): Waits => ({
    movedMs: median(all.map(({ movedMs }) => movedMs)),
    stayedMs: median(all.map(({ stayedMs }) => stayedMs)),
  });
  return {
    join: medians(rounds.map(({ joinedAt, stoppedAt }) => waitsIn(steps, 'join', joinedAt, stoppedAt))),
    stop: medians(rounds.map(({ stoppedAt, endedAt }) => waitsIn(steps, 'stop', stoppedAt, endedAt))),
  };
}

/** It also shows where the time of each move went. */
function waitsIn(steps: readonly Step[], change: string, from: number, to: number): Waits {
  const waits = { movedMs: 0, stayedMs: 0 };
  for (const partition of PARTITIONS) {
    const own = steps.filter((step) => step.partition === partition);
    const messages = own.filter(({ event }) => event === 'message');
    let [longestMs, hasMoved] = [0, false];
    for (const [index, next] of messages.entries()) {
      const last = messages[index - 1];
      if (!last || next.at < from || next.at > to) continue;
      assert.equal(next.offset, last.offset! + 1, 'a message was lost or handled again');
      longestMs = Math.max(longestMs, next.at - last.at);
      if (next.member === last.member) continue;
      hasMoved = true;
      const timeline = own.slice(own.indexOf(last) + 1, own.indexOf(next) + 1);
      progress(
        `  ${change}, partition ${partition}: ${timeline.map(({ event, at }) => `${event} ${at - last.at}`).join(', ')} ms`,
      );
    }
    const kind = hasMoved ? 'movedMs' : 'stayedMs';
    waits[kind] = Math.max(waits[kind], longestMs);
  }
  return waits;
}

/** Writes the state directly, which is much quicker than sending a message for each key. */
async function seed({ bench, topic }: Job, partition: number): Promise<void> {
  const [store, dir] = [`${bench.store}/${topic}-${partition}`, join(bench.dir, randomUUID())];
  const job = await openJob({ store });
  const backend = await openBackend({ store, dir, shards: 1 });
  const users = backend.value('users');
  for (let user = 0; user < keysPerPartition(bench); user++) {
    users.set(`user-${user}`, { count: 1, last: randomBytes(VALUE_BYTES) });
    if (backend.needsDrain) await backend.drain();
  }
  await job.checkpoint([backend], { offsets: { [`${topic}/${partition}`]: '0' } });
  await backend.close();
  await job.close();
  await rm(dir, { recursive: true });
}

/** Resolves to the function that ends it. */
async function keepSending({ bench, topic }: Job): Promise<() => Promise<void>> {
  const producer = kafka().producer({ createPartitioner: kafkajs.Partitioners.DefaultPartitioner });
  await producer.connect();
  const stopping = new AbortController();
  const send = async (): Promise<void> => {
    while (!stopping.signal.aborted) {
      const key = `user-${randomInt(keysPerPartition(bench))}`;
      const messages = PARTITIONS.map((partition) => ({ partition, key, value: randomBytes(VALUE_BYTES) }));
      await Promise.all([producer.send({ topic, messages }), sleep(SEND_INTERVAL_MS)]);
    }
    await producer.disconnect();
  };
  const sending = send();
  return () => {
    stopping.abort();
    return sending;
  };
}

function spawnMember(job: Job) {
  const dir = join(job.bench.dir, randomUUID());
  const runner = fileURLToPath(new URL('child.js', import.meta.url));
  const child = start(process.execPath, [
    runner,
    import.meta.url,
    'runMember',
    JSON.stringify({ ...job, dir }),
  ]);
  const lines: string[] = [];
  createInterface(child.stdout).on('line', (line) => lines.push(line));
  const exited = once(child, 'close').then(([status]) => assert.equal(status, 0, 'a member failed'));
  return {
    dir,
    /** Waits until it has handled a message of so many partitions. */
    async hasHandled(partitionCount: number): Promise<void> {
      while (lines.length < partitionCount) await Promise.race([sleep(20), exited]);
    },
    async stop(): Promise<Step[]> {
      child.kill('SIGTERM');
      await exited;
      return JSON.parse(lines.at(-1)!) as Step[];
    },
  };
}

/** In a process of its own, until SIGTERM. It prints a line at the first message of each partition. */
export async function runMember({
  bench,
  group,
  topic,
  output,
  dir,
}: Job & { dir: string }): Promise<Step[]> {
  const steps: Step[] = [];
  const begun = new Set<number>();
  subscribe('keygroups:partition', (message) => {
    const { partition, event } = message as DiagnosticEvents['keygroups:partition'];
    steps.push({ at: Date.now(), member: process.pid, partition, event });
  });
  let isStopping = false;
  process.once('SIGTERM', () => (isStopping = true));
  const member = startMember({
    client: clientOf(bench),
    group,
    topic,
    store: bench.store,
    dir,
    handler({ key, value, partition, offset }, backend, { emit }) {
      const users = backend.value<{ count: number; last: Buffer }>('users');
      const count = users.get(String(key))!.count + 1;
      users.set(String(key), { count, last: value! });
      emit({ topic: output, key, value: String(count) });
      steps.push({
        at: Date.now(),
        member: process.pid,
        partition,
        event: 'message',
        offset: Number(offset),
      });
      if (!begun.has(partition)) console.log(partition);
      begun.add(partition);
    },
  });
  await member.until(() => isStopping);
  await member.stop();
  return steps;
}
