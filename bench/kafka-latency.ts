import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { ConsumerOptions } from 'keygroups/kafka';
import { clientOf, createTopic, type KafkaBench, startMember } from './kafka-setup.js';
import { progress } from './measure.js';

const SEND_INTERVAL_MS = 20;
/** Two checkpoints at the default interval. */
const LONG_RUN_MS = 20_000;
const SHORT_RUN_MS = 5000;

/** From `emit` until a read-committed reader has the record. */
export interface Latency {
  readonly setting: string;
  readonly medianMs: number;
  readonly p99Ms: number;
}

export async function measureLatencies(bench: KafkaBench): Promise<Latency[]> {
  const changelog = async (commitIntervalMs?: number): Promise<Partial<ConsumerOptions>> => ({
    changelog: { topic: await createTopic(1), commitIntervalMs },
  });
  return [
    await measure(bench, 'no changelog, defaults', LONG_RUN_MS, {}),
    await measure(bench, 'no changelog, checkpoints every 1,000 ms', SHORT_RUN_MS, {
      checkpointIntervalMs: 1000,
    }),
    await measure(bench, 'changelog, defaults', SHORT_RUN_MS, await changelog()),
    await measure(bench, 'changelog, commits every 50 ms', SHORT_RUN_MS, await changelog(50)),
  ];
}

/** One partition gets a steady trickle, which goes on until the end, so that no stop hurries the output. */
async function measure(
  bench: KafkaBench,
  setting: string,
  runMs: number,
  options: Partial<ConsumerOptions>,
): Promise<Latency> {
  progress(`Latency, ${setting}`);
  const [topic, output, group] = [await createTopic(1), await createTopic(1), randomUUID()];
  const member = startMember({
    client: clientOf(bench),
    group,
    topic,
    store: `${bench.store}/${group}`,
    dir: join(bench.dir, group),
    ...options,
    handler({ key }, backend, { emit }) {
      backend.value('last').set(String(key), Date.now());
      emit({ topic: output, value: String(performance.now()) });
    },
  });
  const connection = await clientOf(bench).connect();
  const latencies: number[] = [];
  let isDone = false;
  const trickle = async (): Promise<void> => {
    const records = [{ key: Buffer.from('key'), value: null, headers: {} }];
    for (; !isDone; await sleep(SEND_INTERVAL_MS)) await connection.append({ topic, partition: 0, records });
  };
  const read = async (): Promise<void> => {
    let first: number | undefined;
    for (let offset = 0n; !isDone;) {
      const batch = (await connection.read({ topic: output, partition: 0, offset }))!;
      offset = batch.nextOffset;
      for (const { value } of batch.messages) {
        const emittedAt = Number(String(value));
        if (emittedAt - (first ??= emittedAt) < runMs) latencies.push(performance.now() - emittedAt);
        else isDone = true;
      }
    }
  };
  await Promise.all([trickle(), read(), member.until(() => isDone)]);
  await member.stop();
  await connection.close();
  latencies.sort((a, b) => a - b);
  const at = (fraction: number): number => latencies[Math.floor(latencies.length * fraction)]!;
  return { setting, medianMs: at(0.5), p99Ms: at(0.99) };
}
