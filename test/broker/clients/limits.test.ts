// Where a client meets the limits of a broker: the size of a group, and quotas.
import { randomUUID } from 'node:crypto';
import type { KafkaAssignment, KafkaConnection, KafkaJoin, KafkaProducer } from 'keygroups/kafka';
import { expect, it, onTestFinished } from 'vitest';
import { eventually, freshTopic, namedClient, readToEnd, testConnection } from '../../support/kafka.js';

/** Joins again whenever the group asks, until the connection closes or a join fails. */
function stayIn(connection: KafkaConnection, request: KafkaJoin) {
  const member: { assignment?: KafkaAssignment; error?: unknown } = {};
  const join = () => {
    connection.join(request).then(
      (assignment) => {
        member.assignment = assignment;
        if (assignment.revoked.aborted) join();
        else assignment.revoked.addEventListener('abort', () => queueMicrotask(join));
      },
      (error: unknown) => (member.error = error),
    );
  };
  join();
  return member;
}

it('forms a group of 500 members that advertise', async () => {
  const { topic, group } = await freshTopic(8);
  const client = namedClient('kafkajs', { heartbeatIntervalMs: 2000 });
  const connections: KafkaConnection[] = [];
  onTestFinished(() => Promise.all(connections.map((one) => one.close())).then(() => {}));
  while (connections.length < 500) connections.push(await client.connect());
  const addressOf = (at: number) => `http://orders-${at}.orders.default.svc.cluster.local:8080`;
  const members = connections.map((one, at) => stayIn(one, { group, topic, advertise: addressOf(at) }));

  await eventually(() =>
    expect(members.every(({ assignment }) => assignment?.revoked.aborted === false)).toBe(true),
  );
  const owners: string[] = [];
  for (const [at, { assignment }] of members.entries())
    for (const partition of assignment!.partitions) owners[partition] = addressOf(at);
  expect(new Set(owners).size).toBe(8);
  for (const { assignment } of members) expect(assignment!.owners).toEqual(owners);
});

it('says so when a group is too large for the broker, and joins with a shorter advertise', async () => {
  const { topic, group } = await freshTopic(1);
  const connection = await testConnection();
  await expect(connection.join({ group, topic, advertise: 'x'.repeat(2 ** 20) })).rejects.toMatchObject({
    message: expect.stringMatching(/too large.*shorten advertise/),
  });
  expect((await connection.join({ group, topic, advertise: 'x' })).owners).toEqual(['x']);
});

it('sends the output of 24 partitions under a produce quota, and stays in its group', async () => {
  const [{ topic, group }, clientId] = [await freshTopic(1), randomUUID()];
  const { Admin } = await import('@platformatic/kafka');
  const admin = new Admin({ clientId: 'admin', bootstrapBrokers: [process.env.KEYGROUPS_TEST_KAFKA!] });
  onTestFinished(() => admin.close());
  const ops = [{ key: 'producer_byte_rate', value: 100_000, remove: false } as const];
  await admin.alterClientQuotas({
    entries: [{ entities: [{ entityType: 'client-id', entityName: clientId }], ops }],
  });

  const connection = await testConnection(
    namedClient('platformatic', { sessionTimeoutMs: 4000 }, { clientId }),
  );
  const { lost } = await connection.join({ group, topic });
  const opening = Array.from({ length: 24 }, (_, name) =>
    connection.producer({ id: `${group}-${name}`, topic, partition: 0 }),
  );
  const producers = await Promise.all(opening);
  const send = (producer: KafkaProducer, bytes: number) =>
    producer.send([{ topic, key: null, value: Buffer.alloc(bytes) }], 'sent');
  const startedAt = performance.now();
  // The broker lets ten seconds' worth through. After these two, it throttles every socket for two sessions.
  for (const producer of producers.slice(0, 2)) await send(producer, 900_000);
  await Promise.all(producers.map((producer) => send(producer, 1).then(() => send(producer, 1))));

  expect(performance.now() - startedAt).toBeGreaterThan(4000); // The quota did apply.
  expect(lost.aborted).toBe(false);
  await expect.poll(async () => (await readToEnd(connection, topic)).length).toBe(50);
});
