import { readdirSync } from 'node:fs';
import { type Backend, readCheckpoint } from 'keygroups';
import { type ConsumerOptions, repartition, type RepartitionOptions } from 'keygroups/kafka';
import { expect, it } from 'vitest';
import { javaPartition, PARTITIONERS } from '../../../src/kafka/partitioners.js';
import { coded } from '../../support/coded.js';
import { count, freshJob, patchedClient } from '../../support/kafka-consumer.js';
import { tempDir } from '../../support/temp-dir.js';
import { clusterClient, clusterTopic, eventually, readTopic } from '../../support/test-cluster.js';

const KEYS = 'abcdefghijkl'.split('');
const partitionOf = (key: string, partitionCount: number) => javaPartition(Buffer.from(key), partitionCount);
const MOVER = KEYS.find((key) => partitionOf(key, 2) !== partitionOf(key, 3))!;
const STAYER = KEYS.find((key) => partitionOf(key, 2) === partitionOf(key, 3))!;
const messages = (keys: string[], value = '') => keys.map((key) => ({ key, value, timestamp: 1000 }));
const filesIn = (dir: string) => readdirSync(dir, { recursive: true }).map(String).toSorted();

/** A job on two partitions that has handled each key once, and has stopped. */
async function stoppedJob(options: Partial<ConsumerOptions> = {}) {
  const job = await freshJob(2);
  await job.send(messages(KEYS, 'first'));
  const member = job.start(options);
  await member.until(() => expect(member.handled).toHaveLength(KEYS.length));
  await member.stop();
  const { group, topic, store } = job;
  const to = tempDir();
  const move = (more: Partial<RepartitionOptions> = {}) =>
    repartition({ client: clusterClient(), group, topic, store, to: { store: to }, ...more });
  return { job, to, move };
}

it('moves every kind of state with its key when a topic grows, and leaves the old store alone', async () => {
  const clock = { now: 0 };
  const expiring = (backend: Backend) => backend.value('expiring', { ttlMs: 100 });
  const handler: ConsumerOptions['handler'] = (message, backend) => {
    const [key, value] = [String(message.key), String(message.value)];
    count(message, backend);
    backend.list('list').push(key, value);
    backend.map('map').set(message.key!, value, 1);
    if (value !== 'first') return;
    backend.timers('timers').set(key, 5);
    expiring(backend).set(key, 1);
  };
  const options = { handler, now: () => clock.now };
  const { job, to, move } = await stoppedJob(options);
  await job.send(messages([STAYER], 'unread'));
  await job.grow(3);
  await job.send(messages(KEYS, 'second'));
  const before = filesIn(job.store);
  await move();
  expect(filesIn(job.store)).toEqual(before);
  expect((await readCheckpoint(`${to}/${job.topic}-2`))!.handles[0]!.meta).toMatchObject({
    kafka: { partitionCount: 3, streamTime: 1000 },
  });

  const member = job.start({ ...options, store: to });
  await member.until(() => expect(member.handled).toHaveLength(KEYS.length + 1));
  for (const key of KEYS) {
    const values = key === STAYER ? ['first', 'unread', 'second'] : ['first', 'second'];
    const found = await member.query(key, (backend) => ({
      count: backend.value('counts').get(key),
      list: [...backend.list('list').values(key)],
      fields: [...backend.map('map').entries(Buffer.from(key))].length,
      timers: [...backend.timers('timers').entries()].filter((timer) => timer.key === key),
      expiring: expiring(backend).get(key),
    }));
    const { length } = values;
    expect(found).toEqual({
      count: length,
      list: values,
      fields: length,
      timers: [{ key, time: 5 }],
      expiring: 1,
    });
  }
  clock.now = 200;
  expect(await member.query(MOVER, (backend) => expiring(backend).get(MOVER))).toBeUndefined();
});

it('moves to another topic, once the old one has been read to its end', async () => {
  const { job, to, move } = await stoppedJob();
  const wide = await clusterTopic(3);
  const options = { to: { store: to, topic: wide.topic } };
  await job.send(messages([STAYER]));
  await expect(move(options)).rejects.toThrow(coded('INEXACT', /has not been handled/));
  const catchingUp = job.start();
  await catchingUp.until(() => expect(catchingUp.handled).toHaveLength(1));
  await expect(move(options)).rejects.toThrow(coded('BUSY', /1 members/));
  await catchingUp.stop();

  await wide.send(messages([MOVER]));
  await move(options);
  const member = job.start(options.to);
  await member.until(() => expect(member.handled).toHaveLength(1));
  expect(await member.query(MOVER, (backend) => backend.value('counts').get(MOVER))).toBe(2);
});

it('refuses whatever would not be exact', async () => {
  const { job, to, move } = await stoppedJob();
  await expect(move()).rejects.toThrow(coded('INVALID', /2 partitions already/));
  await job.grow(3);
  await expect(move({ to: { store: job.store } })).rejects.toThrow(coded('INVALID', /not an empty store/));
  await expect(move({ store: tempDir() })).rejects.toThrow(coded('NOT_FOUND'));
  await expect(move({ group: 'other' })).rejects.toThrow(coded('INVALID', /belongs to the group/));
  const basic = patchedClient(() => ({ memberCount: undefined as never }));
  await expect(move({ client: basic })).rejects.toThrow(coded('UNSUPPORTED'));
  await expect(move({ partitioner: 'librdkafka' })).rejects.toThrow(coded('INEXACT', /check partitioner/));

  // A producer that has not heard of the new partition writes while the state is being copied.
  let surveys = 0;
  const client = patchedClient((real) => ({
    async memberCount(request) {
      if (++surveys === 2) await job.send([{ key: MOVER, partition: partitionOf(MOVER, 2) }]);
      return real.memberCount(request);
    },
  }));
  await expect(move({ client })).rejects.toThrow(coded('INEXACT', /the state of its key would go/));
  await expect(job.start({ store: to }).done).rejects.toThrow(coded('INVALID', /has not finished/));
});

it("needs messageKeyOf for state that is not keyed by the message's key", async () => {
  const { job, to, move } = await stoppedJob({
    handler({ key }, backend) {
      backend.value('codes').set(key![0]!, true);
      backend.value('local').set('total', 1);
    },
  });
  await job.grow(3);
  await expect(move()).rejects.toThrow(coded('INVALID', /messageKeyOf/));
  await move({ messageKeyOf: (key, state) => (state === 'local' ? null : Uint8Array.of(key as number)) });
  const read = (backend: Backend) => [
    backend.value('codes').get(MOVER.charCodeAt(0)),
    backend.value('local').get('total'),
  ];
  expect(await job.start({ store: to }).query(MOVER, read)).toEqual([true, undefined]);
});

it('lets a job that was behind catch up, on the very error that it gave', async () => {
  const [job, { topic: output }] = await Promise.all([freshJob(2), clusterTopic(1)]);
  const caughtUp: boolean[] = [];
  const handler: ConsumerOptions['handler'] = (message, backend, context) => {
    count(message, backend);
    caughtUp.push(context.caughtUp);
    const counted = backend.value<number>('counts').get(String(message.key));
    context.emit({ topic: output, value: `${String(message.key)} ${String(message.value)} ${counted}` });
  };
  await job.send(messages(KEYS, '1'));
  const first = job.start({ handler });
  await first.until(() => expect(first.handled).toHaveLength(KEYS.length));
  await first.stop();
  await job.send(messages(KEYS, '2'));
  await job.grow(3);
  await job.send(messages(KEYS, '3'));
  await expect(job.start({ handler }).done).rejects.toThrow(coded('INVALID', /repartition\(/));

  const { group, topic, store } = job;
  const options = { client: clusterClient(), group, topic, store, to: { store: tempDir() } };
  await expect(repartition(options)).rejects.toThrow(coded('INEXACT', /with handler and dir/));
  caughtUp.length = 0;
  const onTick = () => expect.unreachable();
  await repartition({ ...options, handler, dir: tempDir(), onTick, tickIntervalMs: 1 });
  expect(new Set(caughtUp)).toEqual(new Set([false]));
  const member = job.start({ handler, ...options.to });
  await member.until(() => expect(caughtUp).toHaveLength(2 * KEYS.length));
  await member.stop();
  expect((await readTopic(output)).map(({ value }) => String(value)).toSorted()).toEqual(
    KEYS.flatMap((key) => [1, 2, 3].map((round) => `${key} ${round} ${round}`)),
  );
});

it.each([false, true])(
  'finishes a job that crashed with output that is not sent, with changelog: %s',
  async (changelog) => {
    const [{ job, move, to }, output] = await Promise.all([stoppedJob(), clusterTopic(1)]);
    const handler: ConsumerOptions['handler'] = (message, backend, { emit }) => {
      count(message, backend);
      emit({ topic: output.topic, value: message.value });
    };
    const options = { checkpointIntervalMs: 10 };
    const crashing = job.start({
      ...options,
      client: patchedClient(() => ({ producer: () => new Promise(() => {}) })),
      stopTimeoutMs: 500,
      handler: (message, ...rest) =>
        String(message.value) === 'two' ? expect.unreachable() : handler(message, ...rest),
    });
    await crashing.until(() => expect(crashing.open()).toEqual([0, 1]));
    const before = (await job.committedOffsets()).join();
    await job.send(messages([STAYER], 'one'));
    await crashing.until(async () => expect((await job.committedOffsets()).join()).not.toBe(before));
    await job.send(messages([STAYER], 'two'));
    await expect(crashing.done).rejects.toThrow(coded('HANDLER'));
    await eventually(async () => expect(await job.memberCount()).toBe(0));
    await job.grow(3);

    await expect(move()).rejects.toThrow(coded('INEXACT', /output.*with handler and dir/));
    await move({ ...options, changelog, handler, dir: tempDir() });
    const member = job.start({ handler, store: to });
    await member.until(() => expect(member.handled).toHaveLength(1));
    expect(await member.query(STAYER, (backend) => backend.value('counts').get(STAYER))).toBe(3);
    await member.stop();
    expect((await readTopic(output.topic)).map(({ value }) => String(value))).toEqual(['one', 'two']);
  },
);

it('refuses messages that were placed by the old count after others were by the new', async () => {
  const { job, move } = await stoppedJob();
  const arriving = KEYS.find(
    (key) => partitionOf(key, 3) < 2 && partitionOf(key, 2) !== partitionOf(key, 3),
  )!;
  const partition = partitionOf(arriving, 3);
  const leaving = KEYS.find((key) => partitionOf(key, 2) === partition && partitionOf(key, 3) !== partition)!;
  await job.grow(3);
  await job.send([arriving, leaving].map((key) => ({ key, partition })));
  await expect(move({ handler: count, dir: tempDir() })).rejects.toThrow(
    coded('INEXACT', /old partition count/),
  );
});

it("takes no key's stream time back, and moves none past a message that waited", async () => {
  const { job, to, move } = await stoppedJob();
  const busy = KEYS.find((key) => partitionOf(key, 2) !== partitionOf(STAYER, 2))!;
  await job.send([{ key: busy, timestamp: 9000 }]);
  const member = job.start();
  await member.until(() => expect(member.handled).toHaveLength(1));
  await member.stop();
  await job.send([{ key: STAYER, timestamp: 2000 }]);
  await job.grow(3);

  const times: number[] = [];
  const handler: ConsumerOptions['handler'] = (_, __, { streamTime }) => times.push(streamTime);
  await expect(move()).rejects.toThrow(coded('INEXACT', /stream time/));
  await move({ handler, dir: tempDir() });
  await job.send(messages(KEYS, 'late'));
  const moved = job.start({ handler, store: to });
  await moved.until(() => expect(times).toEqual([2000, ...KEYS.map(() => 9000)]));
});

// At two partitions, @platformatic/kafka's partitioner puts every key where Java's does.
it.each(['librdkafka', 'platformatic'] as const)(
  'moves the keys of %s, or says how to',
  async (partitioner) => {
    const job = await freshJob(2);
    const send = (partitionCount: number) =>
      job.send(
        KEYS.map((key) => ({ key, partition: PARTITIONERS[partitioner](Buffer.from(key), partitionCount) })),
      );
    await send(2);
    const first = job.start();
    await first.until(() => expect(first.handled).toHaveLength(KEYS.length));
    await first.stop();
    await job.grow(3);
    const { group, topic, store } = job;
    const options = { client: clusterClient(), group, topic, store, to: { store: tempDir() } };
    await repartition(options);
    await send(3);
    if (partitioner === 'platformatic') {
      await expect(job.start(options.to).done).rejects.toThrow(
        coded('INVALID', /with partitioner: 'platformatic'/),
      );
      options.to.store = tempDir();
      await repartition({ ...options, partitioner });
    }
    const counts: unknown[] = [];
    const member = job.start({
      ...options.to,
      handler: ({ key }, backend) => counts.push(backend.value('counts').get(String(key))),
    });
    await member.until(() => expect(counts).toEqual(KEYS.map(() => 1)));
  },
);

it('refuses a topic that was created again', async () => {
  const { job, move } = await stoppedJob();
  await job.recreate();
  await job.grow(3);
  await expect(move()).rejects.toThrow(coded('INEXACT', /created again/));
});
