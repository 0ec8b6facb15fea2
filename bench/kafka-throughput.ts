import assert from 'node:assert/strict';
import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { openBackend, readCheckpoint } from 'keygroups';
import { clientOf, createTopic, kafka, type KafkaBench, send, startMember } from './kafka-setup.js';
import { median, progress } from './measure.js';

const PARTITIONS = 12;
const MAX_BYTES_PER_PARTITION = 256 * 1024;
const KEY_PREFIX = 'user-';

/** Messages a second. */
export type Throughput = Record<'kafkajs' | 'stateless' | 'counting', number>;

/** Messages a second, with one output record each, until the job has stopped with all of them committed. */
export type OutputThroughput = Record<'changelog' | 'outbox', number>;

interface Backlog {
  readonly bench: KafkaBench;
  readonly topic: string;
  /** By user. */
  readonly counts: Uint32Array;
}

/** Times a run from its first message. */
class Meter {
  readonly #messages: number;
  #seen = 0;
  #startMs = 0;
  /** Up to the last message. Zero until then. */
  perSecond = 0;

  constructor(messages: number) {
    this.#messages = messages;
  }

  tick(key: Buffer | null): string {
    if (this.#seen++ === 0) this.#startMs = performance.now();
    if (this.#seen === this.#messages) this.perSecond = this.perSecondUntilNow();
    return key!.toString();
  }

  perSecondUntilNow(): number {
    return (this.#messages * 1000) / (performance.now() - this.#startMs);
  }
}

export function measureThroughput(bench: KafkaBench): Promise<Throughput> {
  return inTurns(bench, {
    kafkajs: plainKafkajs,
    stateless: (backlog) => keygroups(backlog, 'stateless'),
    counting: (backlog) => keygroups(backlog, 'counting'),
  });
}

export function measureOutput(bench: KafkaBench): Promise<OutputThroughput> {
  return inTurns(bench, {
    changelog: (backlog) => keygroups(backlog, 'with output', true),
    outbox: (backlog) => keygroups(backlog, 'with output'),
  });
}

/** The contenders take turns, so that a noisy moment does not fall on one of them alone. */
async function inTurns<Name extends string>(
  bench: KafkaBench,
  contenders: Record<Name, (backlog: Backlog) => Promise<number>>,
): Promise<Record<Name, number>> {
  const backlog = { bench, topic: await createTopic(PARTITIONS), counts: new Uint32Array(bench.keys) };
  const value = Buffer.alloc(100, 'v');
  await send(backlog.topic, bench.messages, () => {
    const user = Math.floor(Math.random() * bench.keys);
    backlog.counts[user]!++;
    return { key: KEY_PREFIX + user, value };
  });
  const rates = (Object.keys(contenders) as Name[]).map((name) => ({ name, byRun: [] as number[] }));
  for (let round = 0; round <= bench.runs; round++) {
    progress(round === 0 ? 'Throughput, rehearsing' : `Throughput, run ${round} of ${bench.runs}`);
    for (const { name, byRun } of rates) byRun.push(await contenders[name](backlog));
  }
  return Object.fromEntries(rates.map(({ name, byRun }) => [name, median(byRun.slice(1))])) as Record<
    Name,
    number
  >;
}

async function plainKafkajs({ bench, topic }: Backlog): Promise<number> {
  const meter = new Meter(bench.messages);
  const consumer = kafka().consumer({
    groupId: randomUUID(),
    maxWaitTimeInMs: 100,
    maxBytesPerPartition: MAX_BYTES_PER_PARTITION,
  });
  await consumer.subscribe({ topic, fromBeginning: true });
  await consumer.run({
    autoCommit: false,
    async eachBatch({ batch }) {
      for (const { key } of batch.messages) meter.tick(key);
    },
  });
  while (meter.perSecond === 0) await sleep(50);
  await consumer.disconnect();
  return meter.perSecond;
}

async function keygroups(
  backlog: Backlog,
  work: 'stateless' | 'counting' | 'with output',
  changelog = false,
): Promise<number> {
  const { bench, topic } = backlog;
  const meter = new Meter(bench.messages);
  const group = randomUUID();
  const store = `${bench.store}/${group}`;
  const output = work === 'with output' ? await createTopic(PARTITIONS) : undefined;
  const member = startMember({
    client: clientOf(bench, { maxBytesPerPartition: MAX_BYTES_PER_PARTITION }),
    group,
    topic,
    store,
    dir: join(bench.dir, group),
    ...(changelog ? { changelog } : { checkpointIntervalMs: 3000 }),
    handler(message, backend, { emit }) {
      const key = meter.tick(message.key);
      if (work === 'stateless') return;
      const counts = backend.value<number>('counts');
      const count = (counts.get(key) ?? 0) + 1;
      counts.set(key, count);
      if (!output) return;
      const value = Buffer.allocUnsafe(8);
      value.writeDoubleBE(count);
      emit({ topic: output, key: message.key, value });
    },
  });
  await member.until(() => meter.perSecond > 0);
  await member.stop(); // It checkpoints, and sends what is left.
  const stopped = meter.perSecondUntilNow();
  if (work !== 'stateless') await checkState(backlog, store);
  if (output) await checkOutput(backlog, output);
  return output ? stopped : meter.perSecond;
}

async function checkState({ bench, topic, counts }: Backlog, prefix: string): Promise<void> {
  const stored = new Uint32Array(counts.length);
  for (let partition = 0; partition < PARTITIONS; partition++) {
    const store = `${prefix}/${topic}-${partition}`;
    const backend = await openBackend({
      store,
      from: await readCheckpoint(store),
      dir: join(bench.dir, randomUUID()),
    });
    for (const [key, count] of backend.value<number>('counts').entries()) stored[userOf(key)]! += count;
    await backend.close();
  }
  assert.deepEqual(stored, counts, 'wrong counts in the store');
}

/** Each user's committed output must count 1, 2, 3 and so on. */
async function checkOutput({ bench, counts }: Backlog, topic: string): Promise<void> {
  const connection = await clientOf(bench).connect();
  const sent = new Uint32Array(counts.length);
  await sleep(200); // A commit reaches the logs just after it is acknowledged.
  for (let partition = 0; partition < PARTITIONS; partition++) {
    const { end } = await connection.bounds({ topic, partition });
    for (let offset = 0n; offset < end;) {
      const batch = (await connection.read({ topic, partition, offset }))!;
      for (const { key, value } of batch.messages) {
        assert.equal(value!.readDoubleBE(), ++sent[userOf(key)]!, 'an output record is missing or repeated');
      }
      offset = batch.nextOffset;
    }
  }
  await connection.close();
  assert.deepEqual(sent, counts, 'wrong counts in the output');
}

function userOf(key: unknown): number {
  return Number(String(key).slice(KEY_PREFIX.length));
}
