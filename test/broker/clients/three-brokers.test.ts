// Faults that take a cluster. Each is slow to stage, so both clients go through it at the same time.
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { open, readFile } from 'node:fs/promises';
import { connect, createServer } from 'node:net';
import { join } from 'node:path';
import type { Admin } from 'kafkajs';
import { afterAll, beforeAll, expect, it, onTestFinished } from 'vitest';
import type { KafkaConnection } from '../../../src/kafka/client/types.js';
import { startConsumer } from 'keygroups/kafka';
import {
  CLIENT_NAMES,
  eventually,
  namedClient,
  readToEnd,
  testConnection,
  testKafka,
} from '../../support/kafka.js';
import { tempDir } from '../../support/temp-dir.js';
import { type NodeId, PASSWORD, startThreeBrokers, type ThreeBrokers } from '../../support/three-brokers.js';

type Connection = KafkaConnection;

const SASL_AUTHENTICATE = 36;
/** Longer than any test waits, so that a client which relies on it to get past a hung broker fails. */
const requestTimeout = 600_000;

let brokers: ThreeBrokers;
let admin: Admin;
beforeAll(async () => {
  brokers = await startThreeBrokers();
  admin = testKafka({ brokers: [brokers.addressOf(1)] }).admin();
  await admin.connect();
}, 300_000);
afterAll(async () => {
  await brokers.stop();
  await admin.disconnect();
});

/** One of each client. Their first seed is the broker that is about to fail. */
function connectBoth(): Promise<Connection[]> {
  const seeds = { brokers: [brokers.addressOf(2), brokers.addressOf(1)], requestTimeout };
  const connecting = CLIENT_NAMES.map((name) =>
    testConnection(namedClient(name, { heartbeatIntervalMs: 500 }, seeds)),
  );
  return Promise.all(connecting) as Promise<Connection[]>;
}

/** A whole job on the recommended client, which copies each value to `output` if there is one. */
function startJob(topic: string, output?: string): { handled: string[]; finished: Promise<void> } {
  const seeds = { brokers: [brokers.addressOf(2), brokers.addressOf(1)], requestTimeout };
  const [handled, stopping] = [[] as string[], new AbortController()];
  const { finished } = startConsumer({
    client: namedClient('platformatic', { heartbeatIntervalMs: 500 }, seeds),
    group: randomUUID(),
    topic,
    store: tempDir(),
    dir: tempDir(),
    checkpointIntervalMs: 100,
    signal: stopping.signal,
    handler({ value }, _, { emit }) {
      handled.push(String(value));
      if (output) emit({ topic: output, value });
    },
  });
  const ended = finished.catch(() => {});
  onTestFinished(() => {
    stopping.abort();
    return ended;
  });
  return { handled, finished };
}

/** By partition, its replicas. The first is its leader. */
async function createTopic(replicas: NodeId[][], config: Record<string, string> = {}): Promise<string> {
  const topic = randomUUID();
  const replicaAssignment = replicas.map((own, partition) => ({ partition, replicas: own }));
  const configEntries = Object.entries(config).map(([name, value]) => ({ name, value }));
  await admin.createTopics({ topics: [{ topic, replicaAssignment, configEntries }], waitForLeaders: false });
  for (const node of new Set(replicas.flat())) {
    const own = await namedClient('platformatic', {}, { brokers: [brokers.addressOf(node)] }).connect();
    await eventually(() => Promise.all(replicas.map((_, partition) => own.bounds({ topic, partition }))));
    await own.close();
  }
  return topic;
}

function append(connection: Connection, topic: string, partition: number, values: string[]) {
  const records = values.map((value) => ({ key: Buffer.from('k'), value: Buffer.from(value), headers: {} }));
  return eventually(() => connection.append({ topic, partition, records }));
}

const valuesIn = async (connection: Connection, topic: string, partition = 0) =>
  (await eventually(() => readToEnd(connection, topic, { partition }))).map(({ value }) => String(value));

it('is CORRUPT for a stored batch with a changed byte, after the sound batches before it', async () => {
  const topic = await createTopic([[1]]);
  const both = await connectBoth();
  await append(both[0]!, topic, 0, ['sound']);
  await append(both[0]!, topic, 0, ['pay 100']);
  const segment = join(brokers.logsOf(1), `${topic}-0`, '00000000000000000000.log');
  await using file = await open(segment, 'r+');
  await file.write('9', (await readFile(segment)).indexOf('pay 100') + 4);
  for (const connection of both) {
    const first = await connection.read({ topic, partition: 0, offset: 0n });
    expect(first).toMatchObject({ messages: [{ value: Buffer.from('sound') }], nextOffset: 1n });
    await expect(connection.read({ topic, partition: 0, offset: 1n })).rejects.toMatchObject({
      code: 'CORRUPT',
      message: expect.stringContaining(`offset 1 of ${topic}-0`),
    });
  }
});

it('takes a reset during a login for an outage, and a wrong password for a mistake', async () => {
  let resetLogins = false;
  let resets = 0;
  const proxy = createServer((client) => {
    const broker = connect(brokers.saslPort, '127.0.0.1');
    client.on('data', (request: Buffer) => {
      if (!resetLogins || request.readInt16BE(4) !== SASL_AUTHENTICATE) return void broker.write(request);
      resets++;
      client.resetAndDestroy();
    });
    broker.pipe(client);
    client.on('error', () => {}).on('close', () => broker.destroy());
    broker.on('error', () => client.destroy());
  });
  await once(proxy.listen(brokers.saslProxyPort, '127.0.0.1'), 'listening');
  onTestFinished(() => void proxy.close());
  const topic = await createTopic([[1]]);
  const seeds = [`127.0.0.1:${brokers.saslProxyPort}`];

  for (const name of CLIENT_NAMES) {
    const wrong = namedClient(name, {}, { brokers: seeds, password: 'wrong' });
    await expect(wrong.connect()).rejects.toMatchObject({ code: 'INVALID' });
    const connection = await testConnection(namedClient(name, {}, { brokers: seeds, password: PASSWORD }));
    const read = () => connection.read({ topic, partition: 0, offset: 0n });
    await read();

    [resetLogins, resets] = [true, 0];
    const codes = new Set<unknown>();
    // The first reset hits a re-authentication, and the others hit new sockets.
    while (resets < 4) await read().catch((error: { code: string }) => codes.add(error.code));
    resetLogins = false;
    expect([...codes]).toEqual(['UNAVAILABLE']);
    await eventually(read);
  }
});

it('reads on in a compacted topic whose new replica never saw the epoch that was read last', async () => {
  const compacted = { 'cleanup.policy': 'compact', 'segment.ms': '100', 'min.cleanable.dirty.ratio': '0' };
  const topic = await createTopic([[1]], compacted);
  onTestFinished(() => admin.deleteTopics({ topics: [topic] })); // kafkajs's admin fails while any has no leader.
  const both = await connectBoth();
  const [writer, at] = [both[0]!, { topic, partition: 0 }];
  const put = (key: string) =>
    eventually(() =>
      writer.append({ ...at, records: [{ key: Buffer.from(key), value: Buffer.from(key), headers: {} }] }),
    );
  const moveTo = async (node: NodeId) => {
    await admin.alterPartitionReassignments({
      topics: [{ topic, partitionAssignment: [{ partition: 0, replicas: [node] }] }],
    });
    await eventually(async () => {
      const { topics } = await admin.fetchTopicMetadata({ topics: [topic] });
      expect(topics[0]!.partitions[0]).toMatchObject({ leader: node, replicas: [node] });
    });
  };

  await put('stays');
  await moveTo(2);
  const offset = await put('replaced');
  const { nextOffset, leaderEpoch } = (await writer.read({ ...at, offset, leaderEpoch: -1 }))!;
  await moveTo(1);
  await put('replaced');
  await eventually(async () => {
    await put('next segment');
    expect((await readToEnd(writer, topic)).map((message) => message.offset)).not.toContain(offset);
  });
  await moveTo(3);

  for (const connection of both) {
    const batch = await eventually(() => connection.read({ ...at, offset: nextOffset, leaderEpoch }));
    expect([batch!.truncatedAt, String(batch!.messages[0]?.key)]).toEqual([undefined, 'replaced']);
  }
});

it('leaves a broker that is cut off from the controller, although it answers promptly', async () => {
  const topic = await createTopic([[3, 1]]);
  const at = { topic, partition: 0 };
  const through = (node: NodeId) =>
    Promise.all(
      CLIENT_NAMES.map((name) =>
        testConnection(namedClient(name, {}, { brokers: [brokers.addressOf(node)] })),
      ),
    );
  const readers = await through(3);
  await append(readers[0]!, topic, 0, ['before']);
  for (const reader of readers) expect(await valuesIn(reader, topic)).toEqual(['before']);

  brokers.cutOffThird(true);
  onTestFinished(async () => {
    brokers.cutOffThird(false);
    await eventually(async () => expect((await admin.describeCluster()).brokers).toHaveLength(3));
  });
  const brokersKnownTo = async (node: NodeId) => {
    const library = await import('@platformatic/kafka');
    const socket = new library.Connection('test');
    await socket.connect('127.0.0.1', Number(brokers.addressOf(node).split(':')[1]));
    return (await library.metadataV9.api.async(socket, [], false).finally(() => socket.close())).brokers
      .length;
  };
  await expect.poll(() => brokersKnownTo(1)).toBe(2);
  expect(await brokersKnownTo(3)).toBe(3);
  const [writer] = await through(1);
  await append(writer!, topic, 0, ['after', 'after']);
  for (const reader of readers)
    await expect.poll(() => valuesIn(reader, topic)).toEqual(['before', 'after', 'after']);
  // The former leader's log ends before this offset.
  for (const late of await through(3))
    expect(await eventually(() => late.read({ ...at, offset: 2n }))).toMatchObject({ nextOffset: 3n });
});

it('goes on reading, beating and sending once a paused broker has been replaced', async () => {
  const topic = await createTopic([[2, 1]]);
  const output = await createTopic([[2, 1]]);
  // Names that differ by one land on each partition of the internal topics, so the paused broker coordinates some.
  const members = [];
  for (const i of [0, 1, 2]) {
    for (const [kind, connection] of (await connectBoth()).entries()) {
      const name = `paused-${kind}-${i}`;
      const assignment = await eventually(() => connection.join({ group: name, topic }));
      const request = { id: `out-${name}`, topic, partition: 0 };
      members.push({
        connection,
        assignment,
        request,
        producer: await eventually(() => connection.producer(request)),
      });
    }
  }
  // A changelog's connection is in no group, so no heartbeat makes it look at the cluster.
  const loggers = await connectBoth();
  for (const connection of loggers) await append(connection, topic, 0, ['before']);
  const copy = await createTopic([[2, 1]]);
  const job = startJob(topic, copy);
  await expect.poll(() => valuesIn(loggers[0]!, copy)).toEqual(['before', 'before']);

  brokers.signal(2, 'SIGSTOP');
  onTestFinished(() => brokers.signal(2, 'SIGCONT'));
  const logging = Promise.all(loggers.map((connection) => append(connection, topic, 0, ['after'])));
  await Promise.all(
    members.map(async ({ connection, assignment, request, producer }) => {
      const record = { topic: output, key: null, value: Buffer.from(request.id) };
      const sendOnce = async () => {
        const next = await connection.producer(request);
        if (next.progress === undefined) await next.send([record], 'sent');
      };
      await Promise.all([
        eventually(() => connection.read({ topic, partition: 0, offset: 0n })),
        eventually(() => assignment.heartbeat()),
        producer.send([record], 'sent').catch(() => eventually(sendOnce)),
      ]);
      expect(assignment.lost.aborted).toBe(false);
    }),
  );
  await logging;
  const late = await connectBoth(); // Their first seed never answers.
  const expected = members.map(({ request }) => request.id).sort();
  for (const connection of late)
    await expect.poll(async () => (await valuesIn(connection, output)).sort()).toEqual(expected);
  const input = await valuesIn(late[0]!, topic);
  expect(input).toContain('after');
  await expect.poll(() => valuesIn(late[0]!, copy)).toEqual(input);
  expect(job.handled).toEqual(input);
}, 240_000);

it('reads past a partition without a leader, and notices when an unclean election cuts its log', async () => {
  await eventually(async () => expect((await admin.describeCluster()).brokers).toHaveLength(3));
  const topic = await createTopic(
    [
      [2, 3],
      [1, 2],
    ],
    { 'unclean.leader.election.enable': 'true' },
  );
  const both = await connectBoth();
  const writer = both[0]!;
  const job = startJob(topic);
  const at = { topic, partition: 0 };
  const readAt = (connection: Connection, offset: bigint, leaderEpoch: number) =>
    eventually(async () => {
      const batch = await connection.read({ ...at, offset, leaderEpoch });
      expect(batch!.nextOffset > offset || batch!.truncatedAt !== undefined).toBe(true);
      return batch!;
    });

  // Both replicas have offsets 0 and 1. Only broker 2 has 2 and 3, which the readers get.
  await append(writer, topic, 0, ['a', 'b']);
  const shared = await readAt(writer, 0n, -1);
  await brokers.kill(3);
  await append(writer, topic, 0, ['lost', 'lost']);
  const doomed = await readAt(writer, 2n, shared.leaderEpoch!);
  expect(doomed.nextOffset).toBe(4n);
  await expect.poll(() => job.handled).toEqual(['a', 'b', 'lost', 'lost']);

  await brokers.kill(2);
  await append(writer, topic, 1, ['healthy']);
  for (const connection of both) {
    await expect.poll(() => connection.read({ ...at, offset: 4n }).catch(String)).toMatch('has no leader');
    expect(await connection.partitionCount({ topic })).toBe(2);
    const [, healthy] = await Promise.allSettled([
      connection.read({ ...at, offset: 4n }),
      connection.read({ topic, partition: 1, offset: 0n }),
    ]);
    expect(healthy).toMatchObject({ value: { nextOffset: 1n } });
  }
  await append(writer, topic, 1, ['still healthy']);
  await expect.poll(() => job.handled.slice(4)).toEqual(['healthy', 'still healthy']);

  await brokers.start(3);
  await append(writer, topic, 0, ['c', 'd', 'e', 'f']);
  for (const connection of both) {
    expect(await readAt(connection, 4n, doomed.leaderEpoch!)).toMatchObject({
      messages: [],
      nextOffset: 4n,
      truncatedAt: 2n,
    });
    // A reader that had stopped before the cut goes on into the new epoch.
    const after = await readAt(connection, 2n, shared.leaderEpoch!);
    expect(after.messages.map(({ value }) => String(value))).toEqual(['c', 'd', 'e', 'f']);
    expect(after.leaderEpoch).toBeGreaterThan(shared.leaderEpoch!);
    expect(await readAt(connection, 0n, -1)).toMatchObject({
      nextOffset: 2n,
      leaderEpoch: shared.leaderEpoch,
    });
  }
  await expect(job.finished).rejects.toMatchObject({
    code: 'NOT_FOUND',
    message: expect.stringContaining('truncated'),
  });
  expect(job.handled).toHaveLength(6);
}, 240_000);
