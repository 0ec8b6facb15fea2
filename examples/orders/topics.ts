// Looks at the topics from outside the job, as a read-committed consumer would.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Kafka } from 'kafkajs';
import { kafkajsClient } from 'keygroups/kafka';

export const GROUP = 'order-checker';
export const INPUTS = ['orders', 'payments'];
const PATIENCE_MS = 180_000;

/** A check that throws, as it does while the broker is down, is tried again. */
export async function until(what: string, check: () => Promise<boolean>): Promise<void> {
  let cause: unknown;
  for (const start = Date.now(); Date.now() - start < PATIENCE_MS; await sleep(250))
    if (await check().catch((error: unknown) => void (cause = error))) return;
  throw new Error(`Gave up waiting until ${what}`, { cause });
}

export async function withAdmin<T>(
  kafka: Kafka,
  use: (admin: ReturnType<Kafka['admin']>) => Promise<T>,
): Promise<T> {
  const admin = kafka.admin();
  await admin.connect();
  return use(admin).finally(() => admin.disconnect());
}

/** Whether this many members are at work, and have checkpointed every message. */
export function isCaughtUp(kafka: Kafka, members: number): Promise<boolean> {
  return withAdmin(kafka, async (admin) => {
    const [group] = (await admin.describeGroups([GROUP])).groups;
    if (group?.state !== 'Stable' || group.members.length !== members) return false;
    for (const { topic, partitions } of await admin.fetchOffsets({ groupId: GROUP, topics: INPUTS })) {
      for (const { partition, high } of await admin.fetchTopicOffsets(topic))
        if (partitions.find((one) => one.partition === partition)?.offset !== high) return false;
    }
    return true;
  });
}

/** Every result of each order. */
export async function readResults(kafka: Kafka): Promise<Map<string, string[]>> {
  const results = new Map<string, string[]>();
  const at = { topic: 'results', partition: 0 };
  const connection = await kafkajsClient(kafka).connect();
  try {
    const { end } = await connection.bounds(at);
    for (let offset = 0n; offset < end;) {
      const batch = (await connection.read({ ...at, offset }))!;
      for (const { key, value } of batch.messages)
        results.set(String(key), [...(results.get(String(key)) ?? []), String(value)]);
      offset = batch.nextOffset;
    }
    return results;
  } finally {
    await connection.close();
  }
}
