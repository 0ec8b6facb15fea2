import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import fc from 'fast-check';
import kafkajs, { type ISocketFactory } from 'kafkajs';
import { describe, expect, it, onTestFinished } from 'vitest';
import type { KafkaMessage } from '../../../src/kafka/client/types.js';
import { kafkajsClient } from '../../../src/kafka/client/kafkajs.js';
import {
  eventually,
  freshTopic,
  readToEnd,
  testClient,
  testConnection,
  testKafka,
} from '../../support/kafka.js';

const values = (messages: KafkaMessage[]) =>
  messages.map(({ offset, value }) => `${offset}=${value?.toString()}`);

describe('reading', () => {
  it('keeps tombstones, empty values, headers and timestamps apart, from the middle of a batch', async () => {
    const { topic, send } = await freshTopic(1);
    await send([
      { key: 'skipped', value: 'x' },
      { key: 'gone', value: null, timestamp: '1700000000000' },
      { key: null, value: '', headers: { one: 'a', many: ['b', 'c'] } },
    ]);
    const bytes = (text: string) => Buffer.from(text);
    expect(await readToEnd(await testConnection(), topic, { offset: 1n })).toMatchObject([
      { topic, partition: 0, offset: 1n, key: bytes('gone'), value: null, timestamp: 1_700_000_000_000 },
      {
        offset: 2n,
        key: null,
        value: bytes(''),
        headers: { one: bytes('a'), many: [bytes('b'), bytes('c')] },
      },
    ]);
  });

  it.each([1, 150, 100_000])('misses nothing on any partition with reads of %i bytes', async (bytes) => {
    const { topic, send } = await freshTopic(3);
    const partitions = [0, 1, 2];
    for (let i = 0; i < 10; i++) await send(partitions.map((partition) => ({ partition, value: `v${i}` })));
    const connection = await testConnection(testClient({ maxBytesPerPartition: bytes }));
    const read = await Promise.all(
      [...partitions, 0].map((partition) => readToEnd(connection, topic, { partition })),
    );
    for (const messages of read)
      expect(values(messages)).toEqual(Array.from({ length: 10 }, (_, i) => `${i}=v${i}`));
  });

  it.each([
    ['CreateTime', kafkajs.CompressionTypes.None],
    ['LogAppendTime', kafkajs.CompressionTypes.GZIP],
  ])(
    "decodes random messages as kafkajs's consumer does, with %s and compression %i",
    async (time, compression) => {
      const { topic, group, send } = await freshTopic(1, {
        'message.timestamp.type': time,
        'retention.ms': '-1',
      });
      const bytes = fc.option(
        fc.uint8Array({ maxLength: 300, size: 'max' }).map((array) => Buffer.from(array)),
      );
      const message = fc.record({
        key: bytes,
        value: bytes,
        timestamp: fc.integer({ min: Date.now() - 2 ** 30, max: Date.now() }).map(String),
        headers: fc.dictionary(
          fc.constantFrom('a', 'ü', ''),
          fc.array(fc.string(), { minLength: 1, maxLength: 3 }),
        ),
      });
      for (let batch = 0; batch < 3; batch++) await send(fc.sample(message, 200), compression);

      const expected: unknown[] = [];
      const consumer = testKafka().consumer({ groupId: group, maxWaitTimeInMs: 50 });
      onTestFinished(() => consumer.disconnect());
      await consumer.subscribe({ topic, fromBeginning: true });
      await consumer.run({
        async eachMessage({ partition, message: { offset, key, value, timestamp, headers } }) {
          expected.push({
            topic,
            partition,
            offset: BigInt(offset),
            key,
            value,
            timestamp: Number(timestamp),
            headers,
          });
        },
      });
      await expect.poll(() => expected.length).toBe(600);
      expect(await readToEnd(await testConnection(), topic)).toEqual(expected);
    },
  );

  it.each(['snappy', 'lz4', 'zstd'])('reads %s, which kafkajs and Node 20 lack', async (codec) => {
    const { topic, send } = await freshTopic(1, { 'compression.type': codec });
    await send([{ value: 'v' }]);
    expect(values(await readToEnd(await testConnection(), topic))).toEqual(['0=v']);
  });

  it('reads zstd batches that refer far back, in one block or in several', async () => {
    const { topic, send } = await freshTopic(1, { 'compression.type': 'zstd' });
    const sent = [1, 30_000, 60_000, 300_000].map((half) => randomBytes(half).toString('latin1').repeat(2));
    for (const value of sent) await send([{ value: Buffer.from(value, 'latin1') }]);
    const read = await readToEnd(await testConnection(), topic);
    expect(read.map(({ value }, at) => value!.toString('latin1') === sent[at])).toEqual([
      true,
      true,
      true,
      true,
    ]);
  });

  it('leaves out markers, aborted transactions and open ones, however they interleave', async () => {
    const { topic, transactionalProducer } = await freshTopic(1);
    const producers = [await transactionalProducer(), await transactionalProducer()];
    const begin = async (producer: number, value: string) => {
      const transaction = await producers[producer]!.transaction();
      await transaction.send({ topic, messages: [{ key: Buffer.alloc(4), value }, { value }] });
      return transaction;
    };
    const [outer, inner] = [await begin(0, 'aborted'), await begin(1, 'aborted')];
    await inner.abort();
    await (await begin(1, 'first')).commit();
    await outer.abort();
    await (await begin(0, 'second')).commit();
    const open = await begin(1, 'open');

    for (const maxBytesPerPartition of [1, 100_000]) {
      const connection = await testConnection(testClient({ maxBytesPerPartition }));
      await expect
        .poll(async () => (await readToEnd(connection, topic)).map(({ value }) => String(value)))
        .toEqual(['first', 'first', 'second', 'second']);
    }
    await open.abort();
  });

  it('gets past batches that compaction has emptied', async () => {
    const { topic, send, transactionalProducer } = await freshTopic(1, {
      'cleanup.policy': 'compact',
      'min.cleanable.dirty.ratio': '0',
      'segment.ms': '50',
    });
    // The broker keeps the header of an idempotent producer's last batch, to remember its sequence number.
    const transaction = await (await transactionalProducer()).transaction();
    await transaction.send({ topic, messages: [{ key: 'k', value: 'old' }] });
    await transaction.commit();
    await send([{ key: 'k', value: 'new' }]);
    const connection = await testConnection(testClient({ maxBytesPerPartition: 1 }));
    await eventually(async () => {
      await send([{ key: 'roll', value: '' }]);
      const first = await connection.read({ topic, partition: 0, offset: 0n });
      expect(first).toMatchObject({ messages: [], nextOffset: 1n });
    });
    const kept = (await readToEnd(connection, topic)).filter(({ key }) => String(key) === 'k');
    expect(kept.map(({ value }) => String(value))).toEqual(['new']);
  });

  it('tells an offset outside the log from its end, without failing other partitions', async () => {
    const { topic, send, deleteBefore } = await freshTopic(2);
    await send([0, 0, 0, 1].map((partition) => ({ partition, value: 'v' })));
    await deleteBefore(0, 2);
    const connection = await testConnection();
    const read = (partition: number, offset: bigint) => connection.read({ topic, partition, offset });
    expect(await connection.bounds({ topic, partition: 0 })).toEqual({
      start: 2n,
      end: 3n,
      highWatermark: 3n,
    });
    expect(await Promise.all([read(0, 1n), read(1, 0n), read(0, 3n), read(0, 4n)])).toMatchObject([
      undefined,
      { nextOffset: 1n },
      { messages: [], nextOffset: 3n },
      undefined,
    ]);
  });
});

describe('membership', () => {
  it('holds a rebalance, for longer than a session, until the member joins again', async () => {
    const source = await freshTopic(4);
    const { topic, group, admin } = source;
    const first = await testConnection(testClient({ sessionTimeoutMs: 3000 }));
    const before = await first.join({ group, topic });
    expect(before).toMatchObject({ partitions: [0, 1, 2, 3], partitionCount: 4 });

    const joining = (await testConnection()).join({ group, topic });
    await expect.poll(() => before.revoked.aborted).toBe(true);
    await new Promise((resolve) => setTimeout(resolve, 3500));
    expect((await admin.describeGroups([group])).groups[0]).toMatchObject({ state: 'PreparingRebalance' });
    await before.commit(2, 7n);
    expect(await source.committedOffsets()).toEqual([-1, -1, 7, -1]);

    const both = await Promise.all([first.join({ group, topic }), joining]);
    expect(both.flatMap(({ partitions }) => partitions).sort((a, b) => a - b)).toEqual([0, 1, 2, 3]);
    expect(both.map(({ partitions }) => partitions.length)).toEqual([2, 2]);
  });

  it('learns from one heartbeat that the group has dropped it, and can join again', async () => {
    const { topic, group } = await freshTopic(1);
    const silent = await testConnection(testClient({ heartbeatIntervalMs: 59_000, rebalanceTimeoutMs: 500 }));
    const lost = await silent.join({ group, topic });
    const other = await testConnection(testClient({ rebalanceTimeoutMs: 500 }));
    await other.join({ group, topic });
    expect(lost.revoked.aborted).toBe(false);
    await lost.heartbeat();
    expect(lost.revoked.aborted).toBe(true);
    await other.close();
    expect((await silent.join({ group, topic })).partitions).toEqual([0]);
  });

  it('leaves the group and ends its sockets on close', async () => {
    const { topic, group, admin } = await freshTopic(1);
    const sockets: Socket[] = [];
    const client = testClient(
      {},
      {
        socketFactory: ({ host, port, onConnect }) =>
          sockets[sockets.push(connect(port, host, onConnect)) - 1]!,
      },
    );
    const connection = await client.connect();
    await connection.join({ group, topic });
    const reading = connection.read({ topic, partition: 0, offset: 0n });
    await connection.close();
    await reading;
    expect((await admin.describeGroups([group])).groups[0]!.members).toEqual([]);
    expect(new Set(sockets.map((socket) => socket.writableEnded))).toEqual(new Set([true]));
    await expect(connection.bounds({ topic, partition: 0 })).rejects.toMatchObject({ code: 'CLOSED' });
  });
});

it('is sent nothing about topics that it does not use', async () => {
  const [{ topic }, { topic: unused }] = [await freshTopic(1), await freshTopic(1)];
  let received = '';
  const socketFactory: ISocketFactory = ({ host, port, onConnect }) =>
    connect(port, host, onConnect).on('data', (bytes: Buffer) => (received += bytes.toString('latin1')));
  await (await testConnection(testClient({}, { socketFactory }))).bounds({ topic, partition: 0 });
  expect([received.includes(topic), received.includes(unused)]).toEqual([true, false]);
});

it('works without topic ids when the broker says that it is from before Kafka 2.8', async () => {
  const { topic, send } = await freshTopic(1);
  await send([{ value: 'v' }]);
  const METADATA_FROM_VERSION_0 = Buffer.of(0, 3, 0, 0, 0);
  const socketFactory: ISocketFactory = ({ host, port, onConnect }) => {
    let replies = 0;
    // The first two list the broker's versions, for kafkajs and for keygroups.
    return connect(port, host, onConnect).on('data', (bytes: Buffer) => {
      if (replies++ < 2) bytes[bytes.indexOf(METADATA_FROM_VERSION_0, 14) + 5] = 9;
    });
  };
  const connection = await testConnection(testClient({}, { socketFactory }));
  expect(await connection.topicId({ topic })).toBeUndefined();
  expect(values(await readToEnd(connection, topic))).toEqual(['0=v']);
});

describe('failures', () => {
  it('is NOT_FOUND for a missing topic', async () => {
    const joining = (await testConnection()).join({ group: 'g', topic: 'missing' });
    await expect(joining).rejects.toMatchObject({
      code: 'NOT_FOUND',
      message: expect.stringContaining('missing'),
    });
  });

  it('is INVALID for a session timeout that the broker refuses', async () => {
    const { topic, group } = await freshTopic(1);
    const connection = await testConnection(testClient({ sessionTimeoutMs: 100 }));
    await expect(connection.join({ group, topic })).rejects.toMatchObject({ code: 'INVALID' });
  });

  it('is UNAVAILABLE when no broker answers', async () => {
    const server = createServer((socket) => socket.resume().end()).listen(0, '127.0.0.1');
    onTestFinished(() => void server.close());
    await once(server, 'listening');
    const brokers = [`127.0.0.1:${(server.address() as AddressInfo).port}`];
    const client = testClient({}, { brokers, retry: { retries: 0 } });
    await expect(client.connect()).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  });

  it.each([
    [() => kafkajsClient({ brokers: [] } as never), /kafkajs Kafka/],
    [() => kafkajsClient(testKafka(), null as never), /options/],
    [
      () => kafkajsClient(testKafka(), { sessionTimeoutMs: 10, heartbeatIntervalMs: 10 }),
      /heartbeatIntervalMs/,
    ],
    [() => kafkajsClient(testKafka(), { maxBytesPerPartition: 0 }), /maxBytesPerPartition/],
    [() => kafkajsClient({ consumer: () => ({}) }).connect(), /look-alike/],
  ])('is INVALID for bad input %#', async (call, message) => {
    await expect(async () => call()).rejects.toMatchObject({
      code: 'INVALID',
      message: expect.stringMatching(message),
    });
  });
});
