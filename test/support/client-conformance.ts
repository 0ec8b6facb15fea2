// What every `KafkaClient` must do.
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import type {
  KafkaAssignment,
  KafkaClient,
  KafkaConnection,
  KafkaJoin,
  KafkaMessage,
  KafkaOutput,
} from '../../src/kafka/client/types.js';

export interface ClientHarness {
  /** Its members hear of a rebalance within moments. */
  readonly client: KafkaClient;
  /** Resolves to the new topic's name. */
  createTopic(partitionCount: number): Promise<string>;
  growTopic(topic: string, partitionCount: number): Promise<void>;
  /** Moves the log's start, as retention does. */
  deleteBefore(topic: string, partition: number, offset: number): Promise<void>;
}

const bytes = (text: string) => Buffer.from(text);
const eventually = <T>(check: () => T | Promise<T>) => vi.waitFor(check, { timeout: 60_000, interval: 10 });
const revocationOf = ({ revoked }: KafkaAssignment) => eventually(() => expect(revoked.aborted).toBe(true));
const valuesOf = (messages: readonly KafkaMessage[]) => messages.map(({ value }) => String(value));
const ascending = (numbers: readonly number[]) => numbers.toSorted((a, b) => a - b);

function append(connection: KafkaConnection, topic: string, values: string[], partition = 0) {
  const records = values.map((value) => ({ key: bytes('k'), value: bytes(value), headers: {} }));
  return connection.append({ topic, partition, records });
}

async function readAll(connection: KafkaConnection, topic: string, partition = 0) {
  const messages: KafkaMessage[] = [];
  const { start, end } = await connection.bounds({ topic, partition });
  for (let offset = start; offset < end;) {
    const batch = (await connection.read({ topic, partition, offset }))!;
    messages.push(...batch.messages);
    offset = batch.nextOffset;
  }
  return messages;
}

/** `harness` is called in each test. */
export function describeClientConformance(
  name: string,
  harness: () => ClientHarness | Promise<ClientHarness>,
) {
  async function setUp(partitionCount: number) {
    const cluster = await harness();
    const connect = async () => {
      const connection = await cluster.client.connect();
      onTestFinished(() => connection.close());
      return connection;
    };
    const topic = await cluster.createTopic(partitionCount);
    return { cluster, connect, connection: await connect(), topic, group: randomUUID() };
  }

  /** Two members, each of which rejoins holding nothing. */
  async function joinBoth(connect: () => Promise<KafkaConnection>, requests: [KafkaJoin, KafkaJoin]) {
    const [first, second] = [await connect(), await connect()];
    const alone = await first.join(requests[0]);
    const joining = second.join(requests[1]);
    await Promise.race([revocationOf(alone), joining]);
    return Promise.all([first.join(requests[0]), joining]);
  }

  describe(`${name}: reading`, () => {
    it('gives back what was appended, from the middle of a batch', async () => {
      const { connection, topic } = await setUp(2);
      const at = { topic, partition: 1 };
      const records = [
        { key: bytes('skipped'), value: bytes('x'), headers: {} },
        { key: bytes('gone'), value: null, headers: {} },
        { key: bytes(''), value: bytes(''), headers: { one: bytes('a'), ü: bytes('') } },
      ];
      expect(await connection.append({ ...at, records })).toBe(0n);
      expect(await connection.append({ ...at, records })).toBe(3n);
      expect(await connection.bounds(at)).toEqual({ start: 0n, end: 6n, highWatermark: 6n });
      const { messages } = (await connection.read({ ...at, offset: 1n }))!;
      expect(messages.slice(0, 2)).toEqual([
        { ...at, ...records[1], offset: 1n, timestamp: expect.closeTo(Date.now(), -6) },
        { ...at, ...records[2], offset: 2n, timestamp: expect.closeTo(Date.now(), -6) },
      ]);
    });

    it('tells an offset outside the log from its end', async () => {
      const { cluster, connection, topic } = await setUp(1);
      await append(connection, topic, ['a', 'b', 'c']);
      await cluster.deleteBefore(topic, 0, 2);
      const read = (offset: bigint) => connection.read({ topic, partition: 0, offset });
      expect(await Promise.all([1n, 2n, 3n, 4n].map(read))).toMatchObject([
        undefined,
        { nextOffset: 3n },
        { messages: [], nextOffset: 3n },
        undefined,
      ]);
    });

    it('gives the end and the leader epoch', async () => {
      const { connection, topic } = await setUp(1);
      await append(connection, topic, ['a', 'b']);
      const first = await connection.read({ topic, partition: 0, offset: 0n, leaderEpoch: -1 });
      expect(first).toMatchObject({ nextOffset: 2n, end: 2n, highWatermark: 2n, leaderEpoch: 0 });
      const next = await connection.read({ topic, partition: 0, offset: 2n, leaderEpoch: 0 });
      expect(next).toEqual({ messages: [], nextOffset: 2n, end: 2n, highWatermark: 2n, leaderEpoch: 0 });
    });

    it('hands nothing to a reader from an epoch that the log never had', async () => {
      const { connection, topic } = await setUp(1);
      await append(connection, topic, ['a', 'b']);
      const batch = await connection.read({ topic, partition: 0, offset: 1n, leaderEpoch: 7 });
      expect(batch).toMatchObject({ messages: [], nextOffset: 1n, truncatedAt: expect.any(BigInt) });
    });

    it('gives each topic an id of its own', async () => {
      const { cluster, connect, connection, topic } = await setUp(1);
      const id = await connection.topicId({ topic });
      expect(id).toEqual(expect.any(String));
      expect(await (await connect()).topicId({ topic })).toBe(id);
      expect(await connection.topicId({ topic: await cluster.createTopic(1) })).not.toBe(id);
    });

    it('is NOT_FOUND for a missing topic, and CLOSED after close', async () => {
      const { connection, topic, group } = await setUp(3);
      expect(await connection.partitionCount({ topic })).toBe(3);
      const missing = { code: 'NOT_FOUND', message: expect.stringContaining('missing') };
      await expect(connection.partitionCount({ topic: 'missing' })).rejects.toMatchObject(missing);
      await expect(connection.join({ group, topic: 'missing' })).rejects.toMatchObject(missing);
      await connection.close();
      await expect(connection.bounds({ topic, partition: 0 })).rejects.toMatchObject({ code: 'CLOSED' });
    });
  });

  describe(`${name}: groups`, () => {
    it('shares out co-partitioned topics, listed in any order, and tells who owns what', async () => {
      const { cluster, connect, connection, topic, group } = await setUp(3);
      const other = await cluster.createTopic(3);
      const both = await joinBoth(connect, [
        { group, topic, topics: [topic, other], advertise: 'http://a' },
        { group, topic: other, topics: [other, topic], advertise: 'http://b' },
      ]);
      expect(ascending(both.flatMap(({ partitions }) => partitions))).toEqual([0, 1, 2]);
      const owners = [0, 1, 2].map((one) => (both[0].partitions.includes(one) ? 'http://a' : 'http://b'));
      for (const assignment of both) {
        expect(assignment).toMatchObject({ partitionCount: 3, owners });
      }
      await both[0].commit(both[0].partitions[0]!, 5n, other);
      expect(await connection.memberCount({ group })).toBe(2);
      expect(await connection.memberCount({ group: randomUUID() })).toBe(0);
    });

    it('is INVALID for unequal partition counts', async () => {
      const { cluster, connection, topic, group } = await setUp(2);
      const topics = [topic, await cluster.createTopic(3)];
      await expect(connection.join({ group, topic, topics })).rejects.toMatchObject({ code: 'INVALID' });
    });

    it('moves a held partition once its next owner is warm and its holder has let go, and no other', async () => {
      const { connect, connection: first, topic, group } = await setUp(4);
      const second = await connect();
      const alone = await first.join({ group, topic });
      const holder = { group, topic, advertise: 'first', holding: alone.partitions };
      const joining = second.join({ group, topic });
      await revocationOf(alone);
      const [before, cold] = await Promise.all([first.join(holder), joining]);
      const { incoming } = cold;
      expect(incoming).toHaveLength(2);
      expect(before).toMatchObject({ partitions: [0, 1, 2, 3], outgoing: incoming, memberCount: 2 });
      expect(alone.lost.aborted).toBe(false);

      const warm = { group, topic, incoming, warm: incoming };
      const reporting = second.join(warm);
      await revocationOf(before);
      const [kept, waiting] = await Promise.all([first.join(holder), reporting]);
      expect([kept.partitions.length, waiting.partitions.length]).toEqual([2, 0]);
      expect(waiting.owners).toEqual(['first', 'first', 'first', 'first']);

      const rejoining = first.join({ group, topic, holding: kept.partitions });
      await revocationOf(waiting);
      const [still, moved] = await Promise.all([rejoining, second.join(warm)]);
      expect(still.partitions).toEqual(kept.partitions);
      expect(ascending([...still.partitions, ...moved.partitions])).toEqual([0, 1, 2, 3]);

      await second.close();
      await revocationOf(still);
      expect((await first.join({ group, topic, holding: still.partitions })).partitions).toEqual([
        0, 1, 2, 3,
      ]);
      expect(still.lost.aborted).toBe(false);
    });

    it('goes on reading while its join waits, and does not wait for the join to close', async () => {
      const { connect, connection, topic, group } = await setUp(1);
      const alone = await connection.join({ group, topic });
      const second = await connect();
      const outcome = second.join({ group, topic }).catch((error: unknown) => error);
      await revocationOf(alone);
      await append(second, topic, ['a']);
      expect(valuesOf(await readAll(second, topic))).toEqual(['a']);
      await second.close();
      expect(await outcome).toMatchObject({ code: 'CLOSED' });
      expect((await connection.join({ group, topic })).partitions).toEqual([0]);
    });

    it('refuses a member with another topic or another store, until the others have left', async () => {
      const { cluster, connect, connection, topic, group } = await setUp(2);
      const running = await connection.join({ group, topic, storeId: 'a' });
      const late = await connect();
      for (const differing of [{ topic: await cluster.createTopic(3) }, { storeId: 'b' }]) {
        await expect(late.join({ group, topic, storeId: 'a', ...differing })).rejects.toMatchObject({
          code: 'INVALID',
        });
      }
      await running.heartbeat();
      expect(running.revoked.aborted).toBe(false);
      await connection.close();
      expect((await late.join({ group, topic, storeId: 'b' })).partitions).toEqual([0, 1]);
    });

    it('commits an offset while the group rebalances', async () => {
      const { connect, connection, topic, group } = await setUp(2);
      const before = await connection.join({ group, topic });
      const joining = (await connect()).join({ group, topic });
      await revocationOf(before);
      const both = Promise.all([connection.join({ group, topic, holding: [0, 1] }), joining]);
      for (let i = 0; i < 20; i++) await before.commit(0, 1n);
      await both;
      await expect(before.commit(0, 2n)).resolves.toBeUndefined();
    });

    it('refuses a member whose topics overlap those of the group, and leaves the group alone', async () => {
      const { cluster, connect, connection, topic, group } = await setUp(2);
      const topics = [topic, await cluster.createTopic(2)];
      const running = await connection.join({ group, topic });
      await expect((await connect()).join({ group, topic, topics })).rejects.toMatchObject({
        code: 'INVALID',
      });
      await running.heartbeat();
      expect(running.revoked.aborted).toBe(false);
    });

    it('loses its assignment when a topic grows', async () => {
      const { cluster, connection, topic, group } = await setUp(2);
      const before = await connection.join({ group, topic });
      await cluster.growTopic(topic, 3);
      await revocationOf(before);
      expect(before.lost.aborted).toBe(true);
      expect(await connection.join({ group, topic })).toMatchObject({
        partitions: [0, 1, 2],
        partitionCount: 3,
      });
    });
  });

  describe(`${name}: transactions`, () => {
    const keyless = (topic: string, value: string): KafkaOutput => ({
      topic,
      key: null,
      value: bytes(value),
    });

    it('hands its progress to the next producer, which fences it', async () => {
      const { connect, connection, topic, group: id } = await setUp(1);
      const first = await connection.producer({ id, topic, partition: 0 });
      expect(first.progress).toBeUndefined();
      await first.send([keyless(topic, 'a')], 'one');
      await first.send([keyless(topic, 'b')], 'twö');

      const second = await (await connect()).producer({ id, topic, partition: 0 });
      expect(second.progress).toBe('twö');
      await expect(first.send([keyless(topic, 'zombie')], 'stale')).rejects.toMatchObject({ code: 'FENCED' });
      await second.send([keyless(topic, 'c')], 'three');
      await second.send([], 'nothing new');
      expect((await connection.producer({ id, topic, partition: 0 })).progress).toBe('nothing new');
      expect(valuesOf(await readAll(connection, topic))).toEqual(['a', 'b', 'c']);
    });

    it("routes keys as Java's producer does, over several topics", async () => {
      const { cluster, connection, topic, group: id } = await setUp(7);
      const other = await cluster.createTopic(2);
      const producer = await connection.producer({ id, topic, partition: 3 });
      const rich = {
        key: bytes('foobar'),
        value: null,
        headers: { h: bytes('v') },
        timestamp: Date.now() - 5000,
      };
      await producer.send(
        [{ topic, ...rich }, { topic, key: bytes('abc'), value: bytes('') }, keyless(other, 'x')],
        'done',
      );
      await connection.producer({ id, topic, partition: 3 }); // It waits until the commit has reached every log.
      // Kafka's own tests give murmur2('foobar') = -790332482 and murmur2('abc') = 479470107.
      expect(await readAll(connection, topic, (-790332482 & 0x7fffffff) % 7)).toMatchObject([rich]);
      expect(valuesOf(await readAll(connection, topic, 479470107 % 7))).toEqual(['']);
      expect(valuesOf(await readAll(connection, other, 1))).toEqual(['x']);
    });

    it('heeds a partition, and keeps headers that repeat or are null', async () => {
      const { connection, topic, group: id } = await setUp(3);
      const record = {
        topic,
        partition: 2,
        key: bytes('abc'),
        value: bytes('v'),
        headers: { h: [bytes('a'), null, bytes('b')], none: null },
      };
      const producer = await connection.producer({ id, topic, partition: 0 });
      await producer.send([record], 'done');
      await eventually(async () => expect(await readAll(connection, topic, 2)).toMatchObject([record]));
      await expect(producer.send([{ ...record, partition: 3 }], 'more')).rejects.toMatchObject({
        code: 'INVALID',
      });
    });

    it('keeps the order of a transaction that is larger than any one request', async () => {
      const { connection, topic, group: id } = await setUp(1);
      const values = Array.from({ length: 300 }, (_, i) => String(i).padEnd(5000));
      const producer = await connection.producer({ id, topic, partition: 0 });
      await producer.send(
        values.map((value) => keyless(topic, value)),
        'done',
      );
      await eventually(async () => expect(valuesOf(await readAll(connection, topic))).toEqual(values));
    });

    it('sends all or nothing when a topic is missing', async () => {
      const { connection, topic, group: id } = await setUp(1);
      const producer = await connection.producer({ id, topic, partition: 0 });
      const sending = producer.send([keyless(topic, 'a'), keyless('missing', 'b')], 'done');
      await expect(sending).rejects.toMatchObject({ code: 'NOT_FOUND' });
      expect((await connection.producer({ id, topic, partition: 0 })).progress).toBeUndefined();
      expect(await readAll(connection, topic)).toEqual([]);
    });

    it('sends each number once while two producers keep fencing each other', async () => {
      const { connect, connection, topic, group: id } = await setUp(1);
      const total = 12;
      const compete = async (own: KafkaConnection) => {
        for (let done = false; !done;) {
          try {
            const producer = await own.producer({ id, topic, partition: 0 });
            const next = Number(producer.progress ?? 0);
            done = next === total;
            if (!done) await producer.send([keyless(topic, String(next))], String(next + 1));
          } catch (error) {
            expect(error).toMatchObject({ code: expect.stringMatching(/FENCED|UNAVAILABLE/) });
            await sleep(Math.random() * 300);
          }
        }
      };
      const rival = await connect();
      await Promise.all([compete(connection), compete(rival)]);
      expect(valuesOf(await readAll(connection, topic))).toEqual(
        Array.from({ length: total }, (_, i) => String(i)),
      );
    });
  });
}
