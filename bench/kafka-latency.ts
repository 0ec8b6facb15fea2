import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { type ObjectStore, s3Store } from 'keygroups';
import type { ConsumerOptions } from 'keygroups/kafka';
import { clientOf, createTopic, type KafkaBench, type Member, startMember } from './kafka-setup.js';
import { progress } from './measure.js';

/** It shares no factor with the commit intervals, so that messages fall on all parts of one. */
const SEND_INTERVAL_MS = 7;
const WARM_UP_MS = 3000;
const RUN_MS = 10_000;
const NEVER_MS = 3_600_000;

/** From the send of a message until a read-committed reader has its output. */
export interface Latency {
  readonly medianMs: number;
  readonly p99Ms: number;
}

/** Starts a job that counts the keys of one topic, and sends each new count to another. */
export type Counter = (input: string, output: string) => Member;

export function ourCounter(bench: KafkaBench, options: Partial<ConsumerOptions>): Counter {
  return (topic, output) => {
    const group = randomUUID();
    return startMember({
      client: clientOf(bench),
      group,
      topic,
      store: `${bench.store}/${group}`,
      dir: join(bench.dir, group),
      ...options,
      handler({ key }, backend, { emit }) {
        const count = backend.value<number>('counts').update(String(key), (before = 0) => before + 1);
        emit({ topic: output, key, value: String(count) });
      },
    });
  };
}

/**
 * One partition gets a steady trickle, which goes on until the end, so that no stop hurries the output. A message's key
 * is the time of its send. `onOutput` hears of each record that counts.
 */
export async function measureLatency(
  bench: KafkaBench,
  setting: string,
  start: Counter,
  { runMs = RUN_MS, onOutput = (): void => {} } = {},
): Promise<Latency> {
  progress(`Latency, ${setting}`);
  const [topic, output] = [await createTopic(1), await createTopic(1)];
  const counter = start(topic, output);
  const connection = await clientOf(bench).connect();
  const latencies: number[] = [];
  let isDone = false;
  const trickle = async (): Promise<void> => {
    for (; !isDone; await sleep(SEND_INTERVAL_MS)) {
      const records = [
        { key: Buffer.from(String(performance.now())), value: Buffer.alloc(100), headers: {} },
      ];
      await connection.append({ topic, partition: 0, records });
    }
  };
  const read = async (): Promise<void> => {
    let from: number | undefined;
    for (let offset = 0n; !isDone;) {
      const batch = (await connection.read({ topic: output, partition: 0, offset }))!;
      offset = batch.nextOffset;
      for (const { key } of batch.messages) {
        const sentAt = Number(String(key));
        from ??= performance.now() + WARM_UP_MS;
        isDone ||= sentAt >= from + runMs;
        if (sentAt < from || isDone) continue;
        latencies.push(performance.now() - sentAt);
        onOutput();
      }
    }
  };
  await Promise.all([trickle(), read(), counter.until(() => isDone)]).finally(() => counter.stop());
  await connection.close();
  latencies.sort((a, b) => a - b);
  const at = (fraction: number): number => latencies[Math.floor(latencies.length * fraction)]!;
  return { medianMs: at(0.5), p99Ms: at(0.99) };
}

/** The calls that a job with a changelog makes to its store while it commits for two seconds, with no snapshot due. */
export async function countStoreRequests(bench: KafkaBench): Promise<number> {
  let calls = 0;
  const store = (name: string): ObjectStore => {
    const inner = s3Store({ bucket: new URL(bench.store).host, prefix: name });
    const counted = Object.entries(inner).map(([member, value]: [string, unknown]) => [
      member,
      typeof value === 'function' ? (...args: unknown[]): unknown => (calls++, value(...args)) : value,
    ]);
    return Object.fromEntries(counted) as ObjectStore;
  };
  const seen: number[] = [];
  const counter = ourCounter(bench, { changelog: true, checkpointIntervalMs: NEVER_MS, store });
  await measureLatency(bench, 'store requests', counter, {
    runMs: 2000,
    onOutput: () => void seen.push(calls),
  });
  if (seen[0] === 0) throw new Error("The job's first snapshot was not counted");
  return seen.at(-1)! - seen[0]!;
}
