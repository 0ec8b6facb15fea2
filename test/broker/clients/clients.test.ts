// What only a real client can get wrong, on one broker.
import { once } from 'node:events';
import { type AddressInfo, createServer } from 'node:net';
import { describe, expect, it, onTestFinished } from 'vitest';
import { platformaticClient } from '../../../src/kafka/client/platformatic.js';
import {
  CLIENT_NAMES,
  eventually,
  freshTopic,
  namedClient,
  readToEnd,
  testConnection,
  testKafka,
} from '../../support/kafka.js';

/** kafkajs's own consumer, which offers and leads exactly as a member of the first release does. */
async function olderMember(group: string, topic: string) {
  const consumer = testKafka().consumer({ groupId: group, heartbeatInterval: 50, maxWaitTimeInMs: 50 });
  onTestFinished(() => consumer.disconnect());
  await consumer.subscribe({ topic });
  await consumer.run({ eachMessage: async () => {} });
  return consumer;
}

describe.each(CLIENT_NAMES)('%s', (name) => {
  const connect = (options = {}) => testConnection(namedClient(name, options));

  // With `compression.type` set, the broker compresses with the same Java code as Java's producer.
  it.each(['gzip', 'snappy', 'lz4', 'zstd'])('reads %s without set-up', async (codec) => {
    const { topic, send } = await freshTopic(1, { 'compression.type': codec });
    const values = Array.from({ length: 400 }, (_, i) => `${i}`.padEnd(500, `${i * i}`)); // Several blocks.
    await send(values.map((value) => ({ value })));
    expect((await readToEnd(await connect(), topic)).map(({ value }) => String(value))).toEqual(values);
  });

  it('takes a topic that it knew and cannot find for an outage', async () => {
    const { topic, admin } = await freshTopic(1);
    const [knew, fresh] = [await connect(), await connect()];
    await knew.bounds({ topic, partition: 0 });
    await admin.deleteTopics({ topics: [topic] });
    await eventually(async () => expect(await admin.listTopics()).not.toContain(topic));
    await expect(fresh.partitionCount({ topic })).rejects.toMatchObject({ code: 'NOT_FOUND' });
    for (let i = 0; i < 2; i++) {
      await expect(knew.read({ topic, partition: 0, offset: 0n })).rejects.toMatchObject({
        code: 'UNAVAILABLE',
      });
    }
  });

  it('finds a batch size that a topic takes, and is INVALID for a record that it never will', async () => {
    const { topic, group: id } = await freshTopic(1, { 'max.message.bytes': '5000' });
    const connection = await connect();
    const send = async (sizes: number[]) => {
      const records = sizes.map((size) => ({ topic, key: null, value: Buffer.alloc(size) }));
      await (await connection.producer({ id, topic, partition: 0 })).send(records, 'sent');
    };
    await expect(send([6000])).rejects.toMatchObject({
      code: 'INVALID',
      message: expect.stringContaining('max.message.bytes'),
    });
    const sizes = Array.from({ length: 30 }, (_, i) => 1000 + i);
    await expect(send(sizes)).rejects.toMatchObject({ code: 'UNAVAILABLE' });
    await eventually(() => send(sizes));
    await expect
      .poll(async () => (await readToEnd(connection, topic)).map(({ value }) => value!.length))
      .toEqual(sizes);
  });

  it('does not count on holding partitions after the group has dropped it', async () => {
    const { topic, group } = await freshTopic(2);
    const silent = await connect({ heartbeatIntervalMs: 59_000, rebalanceTimeoutMs: 500 });
    const before = await silent.join({ group, topic });
    const other = await connect({ rebalanceTimeoutMs: 500 });
    expect((await other.join({ group, topic })).partitions).toEqual([0, 1]);
    await other.close();
    await silent.join({ group, topic, holding: before.partitions });
    expect(before.lost.aborted).toBe(true);
  });

  it('refuses to join a member of the first release, and joins once that has stopped', async () => {
    const { topic, group } = await freshTopic(2);
    const older = await olderMember(group, topic);
    const connection = await connect();
    await expect(connection.join({ group, topic })).rejects.toMatchObject({
      code: 'INVALID',
      message: expect.stringMatching(/earlier release.*stop them all first/),
    });
    await older.disconnect();
    expect((await connection.join({ group, topic })).partitions).toEqual([0, 1]);
  });

  it('is UNAVAILABLE when no broker answers', async () => {
    const server = createServer((socket) => socket.resume().end()).listen(0, '127.0.0.1');
    onTestFinished(() => void server.close());
    await once(server, 'listening');
    const brokers = [`127.0.0.1:${(server.address() as AddressInfo).port}`];
    await expect(namedClient(name, {}, { brokers, retries: 1 }).connect()).rejects.toMatchObject({
      code: 'UNAVAILABLE',
    });
  });
});

it('shares a group between the two clients', async () => {
  const [{ topic, group }, { topic: other }] = [await freshTopic(2), await freshTopic(2)];
  const request = (advertise: string) => ({ group, topic, topics: [topic, other], advertise });
  for (const [leader, follower] of [CLIENT_NAMES, CLIENT_NAMES.toReversed()]) {
    const [first, second] = [
      await testConnection(namedClient(leader!)),
      await testConnection(namedClient(follower!)),
    ];
    const alone = await first.join(request(leader!));
    const joining = second.join(request(follower!));
    await expect.poll(() => alone.revoked.aborted).toBe(true);
    const both = await Promise.all([first.join(request(leader!)), joining]);
    expect(both.map(({ owners, partitions }) => owners[partitions[0]!])).toEqual([leader, follower]);
    await Promise.all([first.close(), second.close()]);
  }
});

it("gives up on a silent broker after platformatic's requestTimeout", async () => {
  const server = createServer((socket) => socket.resume()).listen(0, '127.0.0.1');
  onTestFinished(() => void server.close());
  await once(server, 'listening');
  const bootstrapBrokers = [{ host: '127.0.0.1', port: (server.address() as AddressInfo).port }];
  await expect(
    platformaticClient({ bootstrapBrokers, requestTimeout: 200, retries: false }).connect(),
  ).rejects.toMatchObject({
    code: 'UNAVAILABLE',
    message: expect.stringContaining('did not answer in 200 ms'),
  });
  await expect(platformaticClient({ bootstrapBrokers: ['127.0.0.1:kafka'] }).connect()).rejects.toMatchObject(
    { code: 'INVALID' },
  );
});
