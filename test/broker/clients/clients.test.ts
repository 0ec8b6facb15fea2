// What only a real client can get wrong, on one broker.
import { once } from 'node:events';
import { type AddressInfo, createServer } from 'node:net';
import kafkajs from 'kafkajs';
import { describe, expect, it, onTestFinished } from 'vitest';
import type { KafkaConnection } from '../../../src/kafka/client.js';
import { platformaticClient } from '../../../src/kafka/platformatic/client.js';
import {
  CLIENT_NAMES,
  eventually,
  freshTopic,
  namedClient,
  readToEnd,
  testConnection,
  testKafka,
} from '../../support/kafka.js';

const ascending = (numbers: readonly number[]) => numbers.toSorted((a, b) => a - b);

/** kafkajs's own consumer, which offers and leads exactly as a member of keygroups 0.1 does. */
async function olderMember(group: string, topic: string) {
  const consumer = testKafka().consumer({ groupId: group, heartbeatInterval: 50, maxWaitTimeInMs: 50 });
  onTestFinished(() => consumer.disconnect());
  const member = { partitions: [] as number[] };
  consumer.on(
    consumer.events.GROUP_JOIN,
    ({ payload }) => (member.partitions = payload.memberAssignment[topic] ?? []),
  );
  await consumer.subscribe({ topic });
  await consumer.run({ eachMessage: async () => {} });
  return member;
}

describe.each(CLIENT_NAMES)('%s', (name) => {
  const connect = async (options = {}) =>
    (await testConnection(namedClient(name, options))) as Required<KafkaConnection>;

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
    expect(before.lost!.aborted).toBe(true);
  });

  describe('beside an older member', () => {
    it('follows it, and then rebalances eagerly', async () => {
      const { topic, group } = await freshTopic(4);
      const older = await olderMember(group, topic);
      const assignment = await (await connect()).join({ group, topic, advertise: 'here' });
      expect(assignment).toMatchObject({ partitionCount: 4, cooperative: false });
      await expect
        .poll(() => ascending([...older.partitions, ...assignment.partitions]))
        .toEqual([0, 1, 2, 3]);
    });

    it('leads it', async () => {
      const { topic, group } = await freshTopic(4);
      const connection = await connect();
      const alone = await connection.join({ group, topic });
      const joining = olderMember(group, topic);
      await expect.poll(() => alone.revoked.aborted).toBe(true);
      const [{ partitions }, older] = await Promise.all([connection.join({ group, topic }), joining]);
      expect(partitions).toHaveLength(2);
      expect(ascending([...older.partitions, ...partitions])).toEqual([0, 1, 2, 3]);
    });

    it('is INVALID if that leader reads another topic, or this member several', async () => {
      const [{ topic: theirs, group }, { topic }] = [await freshTopic(1), await freshTopic(1)];
      await olderMember(group, theirs);
      const connection = await connect();
      const invalid = { code: 'INVALID' };
      await expect(connection.join({ group, topic: theirs, topics: [theirs, topic] })).rejects.toMatchObject(
        invalid,
      );
      await expect(connection.join({ group, topic })).rejects.toMatchObject(invalid);
    });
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
    expect(both.map(({ owners, partitions }) => owners![partitions[0]!])).toEqual([leader, follower]);
    await Promise.all([first.close(), second.close()]);
  }
});

it("is UNSUPPORTED for several topics under a user's kafkajs assigner", async () => {
  const [{ topic, group }, { topic: other }] = [await freshTopic(1), await freshTopic(1)];
  const options = { partitionAssigners: [kafkajs.PartitionAssigners.roundRobin] };
  const connection = await testConnection(namedClient('kafkajs', options as object));
  await expect(connection.join({ group, topic, topics: [topic, other] })).rejects.toMatchObject({
    code: 'UNSUPPORTED',
  });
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
