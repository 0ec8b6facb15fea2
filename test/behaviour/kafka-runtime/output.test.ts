import { cpSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { KeyGroupsError, openJob } from 'keygroups';
import type { ConsumerOptions, KafkaProducer, PartitionContext } from 'keygroups/kafka';
import { expect, it } from 'vitest';
import { checkPartitioner } from '../../../src/kafka/partitioners.js';
import { coded } from '../../support/coded.js';
import { freshJob, gate, listenTo, patchedClient, type TestMember } from '../../support/kafka-consumer.js';
import { tempDir } from '../../support/temp-dir.js';
import { clusterClient, clusterTopic, readTopic, type SentMessage } from '../../support/test-cluster.js';

/** A job that emits each message's key. */
async function echoJob() {
  const [job, { topic }] = await Promise.all([freshJob(1), clusterTopic(1)]);
  const handler: ConsumerOptions['handler'] = ({ key }, _, { emit }) => emit({ topic, value: key });
  const output = async () => (await readTopic(topic)).map(({ value }) => String(value)).join('');
  return {
    ...job,
    outputTopic: topic,
    start: (options?: Partial<ConsumerOptions>) =>
      job.start({ handler, checkpointIntervalMs: 10, ...options }),
    /** Waits for the last letter, so that a duplicate before it is a failure and not a reason to wait. */
    async expectOutput(member: TestMember, letters: string) {
      await member.until(async () => expect(await output()).toContain(letters.at(-1)));
      expect(await output()).toBe(letters);
    },
    output,
  };
}

/** `around` stands in for each transaction that has records. */
const sendingWith = (around: (send: () => Promise<void>) => Promise<void>, client = clusterClient()) =>
  patchedClient(
    (real) => ({
      async producer(request): Promise<KafkaProducer> {
        const producer = await real.producer(request);
        return {
          progress: producer.progress,
          send: (records, note) =>
            records.length === 0 ? producer.send(records, note) : around(() => producer.send(records, note)),
        };
      },
    }),
    client,
  );

const fatal = () => Promise.reject(new KeyGroupsError('INVALID', 'crash'));

it('sends keys, tombstones and headers as they were at the call, once a checkpoint holds them', async () => {
  const job = await echoJob();
  const topic = job.outputTopic;
  await job.sendKeys(0, 'a');
  const member = job.start({
    checkpointIntervalMs: 3_600_000,
    handler(_, __, { emit }) {
      const reused = Uint8Array.of(1, 2);
      emit({ topic, key: 'ü', value: reused, headers: { text: 'x', bytes: reused, absent: undefined } });
      reused.fill(0);
      const bad = [
        undefined,
        { topic: 'a/b', value: '' },
        { topic },
        { topic, key: 1, value: '' },
        { topic, value: Buffer.alloc(1_000_000) },
        { topic, value: '', headers: { n: 1 } },
        { topic, value: '', timestamp: new Date() },
        { topic, value: '', partition: -1 },
        { topic, value: '', partiton: 0 },
        { topic, value: '', headers: new Map() },
      ];
      for (const record of bad) expect(() => emit(record as never)).toThrow(coded('INVALID'));
      emit({ topic, key: '', value: null });
    },
  });
  await member.until(() => expect(member.handled).toHaveLength(1));
  expect(await job.output()).toBe('');
  await member.stop();
  await expect
    .poll(() => readTopic(topic), { timeout: 60_000 })
    .toMatchObject([
      {
        key: Buffer.from('ü'),
        value: Buffer.of(1, 2),
        headers: { text: Buffer.from('x'), bytes: Buffer.of(1, 2) },
      },
      { key: Buffer.alloc(0), value: null, headers: {} },
    ]);
});

/** What a job sends to a topic of six partitions, for these messages. */
async function outputOf(
  messages: SentMessage[],
  optionsFor: (topic: string) => Partial<ConsumerOptions>,
  length = messages.length,
) {
  const [job, { topic }] = await Promise.all([freshJob(1), clusterTopic(6)]);
  await job.send(messages);
  const member = job.start({ checkpointIntervalMs: 10, ...optionsFor(topic) });
  await member.until(async () => expect(await readTopic(topic)).toHaveLength(length));
  await member.stop();
  return (await readTopic(topic)).toSorted((a, b) => a.key!.compare(b.key!));
}

it.each(['librdkafka', (key: Buffer, count: number) => key[0]! % count] as const)(
  'sends a key where the partitioner %s does, unless the record names a partition',
  async (partitioner) => {
    const messages = 'abcdefghz'.split('').map((key) => ({ key }));
    const output = await outputOf(messages, (topic) => ({
      partitioner,
      handler: ({ key }, _, { emit }) =>
        emit({ topic, key, value: '', partition: String(key) === 'z' ? 1 : undefined }),
    }));
    const partitionOf = checkPartitioner(partitioner);
    expect(output.map(({ partition }) => partition)).toEqual(
      messages.map(({ key }) => (key === 'z' ? 1 : partitionOf(Buffer.from(key), 6))),
    );
  },
);

it("gives a record its message's timestamp, or in onTick the stream time, unless it has its own", async () => {
  const time = Date.now() - 3_600_000;
  const messages = [
    { key: 'a', timestamp: time },
    { key: 'b', timestamp: time - 5 },
    { key: 'c', timestamp: time - 9 },
  ];
  let handled = 0;
  const options = (topic: string): Partial<ConsumerOptions> => ({
    tickIntervalMs: 10,
    handler: ({ key }, _, { emit }) =>
      emit({ topic, key, value: '', ...(++handled === 3 && { timestamp: time - 77 }) }),
    onTick(_, { emit }) {
      if (handled === 3) emit({ topic, key: 'tick', value: String(handled++) });
    },
  });
  const output = await outputOf(messages, options, 4);
  expect(output.map(({ timestamp }) => time - timestamp)).toEqual([0, 5, 77, 0]);
});

it('takes a whole message, with repeated and null headers, and sends it where its new key goes', async () => {
  const headers = { trace: [Buffer.from('1'), null, Buffer.from('2')], empty: null };
  const output = await outputOf([{ key: 'a' }], (topic) => ({
    handler(message, _, { emit }) {
      expect(() => emit({ ...message, topic, partition: 3 })).toThrow(coded('INVALID', /leave out `offset`/));
      emit({ ...message, topic, key: 'new', headers });
    },
  }));
  expect(output).toMatchObject([{ partition: checkPartitioner()(Buffer.from('new'), 6), headers }]);
  expect(output[0]!.partition).not.toBe(0);
});

it('fails the handler that emits to a missing topic or partition, and loses nothing once it is fixed', async () => {
  const job = await echoJob();
  await job.sendKeys(0, 'abcde');
  for (const [mistake, message] of [
    [{ topic: 'misspelt' }, /offset 2.*misspelt/],
    [{ partition: 1 }, /offset 2.*no partition 1/],
  ] as const) {
    const handler: ConsumerOptions['handler'] = ({ key, offset }, _, { emit }) =>
      emit({ topic: job.outputTopic, value: key, ...(offset === 2n && mistake) });
    await expect(job.start({ handler }).done).rejects.toThrow(coded('HANDLER', message));
  }
  await job.expectOutput(job.start(), 'abcde');
});

it('goes on checkpointing while it cannot leave a note, and then sends without waiting for an interval', async () => {
  const job = await echoJob();
  await job.sendKeys(0, 'ab');
  const client = patchedClient(() => ({ producer: () => new Promise(() => {}) }));
  const cutOff = job.start({ client, stopTimeoutMs: 500 });
  await cutOff.until(async () => expect(await job.committedOffsets()).toEqual([2]));
  await cutOff.stop();
  await job.expectOutput(job.start({ checkpointIntervalMs: 3_600_000 }), 'ab');
});

it('is INVALID after the handler has finished', async () => {
  const job = await echoJob();
  await job.sendKeys(0, 'a');
  let kept: PartitionContext | undefined;
  const member = job.start({ handler: (_, __, context) => void (kept = context) });
  await member.until(() => expect(kept).toBeDefined());
  expect(() => kept!.emit({ topic: job.outputTopic, value: '' })).toThrow(coded('INVALID', /only while/));
});

it('sends once although each transaction fails before it is sent, and then loses its reply', async () => {
  const job = await echoJob();
  let sends = 0;
  const client = sendingWith(async (send) => {
    if (++sends % 2 === 0) await send();
    throw new Error('connection reset');
  });
  const member = job.start({ client });
  for (const letters of ['a', 'ab', 'abc']) {
    await job.sendKeys(0, letters.at(-1)!);
    await job.expectOutput(member, letters);
  }
});

it('stops once transactions have failed for outageTimeoutMs, although each new producer opens', async () => {
  const job = await echoJob();
  await job.sendKeys(0, 'a');
  let sends = 0;
  const client = sendingWith((send) => (++sends > 5 ? send() : Promise.reject(new Error('no leader'))));
  const member = job.start({ client, outageTimeoutMs: 20, stopTimeoutMs: 0 });
  await expect(job.expectOutput(member, 'a')).rejects.toThrow(coded('UNAVAILABLE', /no leader/));
  await job.expectOutput(job.start(), 'a');
});

it.each([
  ['before its transaction', fatal],
  ['after its transaction', (send: () => Promise<void>) => send().then(fatal)],
])('sends once when a member dies %s, also if the group is renamed', async (_, around) => {
  const job = await echoJob();
  await job.sendKeys(0, 'ab');
  await expect(job.start({ client: sendingWith(around) }).done).rejects.toThrow('crash');
  await job.sendKeys(0, 'c');
  await job.expectOutput(job.start({ group: `${job.group}-2`, onGroupChange: 'continue' }), 'abc');
});

it('sends nothing that a fenced owner or a failed handler emitted', async () => {
  const job = await echoJob();
  let runs = 0;
  const member = job.start({
    async handler({ key }, _, { emit }) {
      emit({ topic: job.outputTopic, value: `${String(key)}${++runs}` });
      if (runs === 1) await (await openJob({ store: join(job.store, `${job.topic}-0`) })).close();
      if (runs === 3) throw new Error('poison');
    },
  });
  await job.sendKeys(0, 'a');
  await job.expectOutput(member, 'a2');
  await job.sendKeys(0, 'b');
  await expect(member.done).rejects.toThrow(coded('HANDLER'));
  await job.expectOutput(job.start(), 'a2b');
});

it('sends nothing from an owner that was paused before it opened its producer', async () => {
  const job = await echoJob();
  const asleep = gate();
  let paused = false;
  const timing = { rebalanceTimeoutMs: 500 };
  const client = patchedClient(
    (real) => ({
      // With a second message it would checkpoint, and learn that way that it is fenced.
      read: (request) => (request.offset > 0n ? new Promise(() => {}) : real.read(request)),
      async producer(request) {
        paused = true;
        await asleep.passed;
        return real.producer(request);
      },
    }),
    clusterClient({ ...timing, heartbeatIntervalMs: 59_000 }),
  );
  const zombie = job.start({ client });
  await job.sendKeys(0, 'a');
  await zombie.until(() => expect(paused).toBe(true));
  const owner = job.start({ client: clusterClient(timing) });
  await job.expectOutput(owner, 'a');
  await job.sendKeys(0, 'b');
  await job.expectOutput(owner, 'ab');

  expect(zombie.seen('fenced')).toEqual([]);
  asleep.open();
  await zombie.until(async () => expect(zombie.seen('fenced').length + (await job.output()).length).toBe(3));
  await zombie.stop();
  await job.sendKeys(0, 'c');
  await job.expectOutput(owner, 'abc');
});

it('loses no output of a store that starts afresh, or from an earlier checkpoint, under the same group', async () => {
  const job = await echoJob();
  const earlier = tempDir();
  for (const [letter, expected, afterwards] of [
    ['a', 'a', () => rmSync(job.store, { recursive: true })],
    ['b', 'aab', () => cpSync(job.store, earlier, { recursive: true })],
    [
      'c',
      'aabc',
      () => [rmSync(job.store, { recursive: true }), cpSync(earlier, job.store, { recursive: true })],
    ],
    ['d', 'aabccd', () => {}],
  ] as const) {
    await job.sendKeys(0, letter);
    const member = job.start();
    await job.expectOutput(member, expected);
    await member.stop();
    afterwards();
  }
});

it('starts only if its outputTopics exist', async () => {
  const job = await echoJob();
  await job.sendKeys(0, 'a');
  const refused = job.start({ outputTopics: [job.outputTopic, 'missing'] });
  await expect(refused.done).rejects.toThrow(coded('NOT_FOUND', /missing/));
  expect(refused.seen('assigned')).toEqual([]);
  await job.expectOutput(job.start({ outputTopics: [job.outputTopic] }), 'a');
});

it('keeps output for a topic that is missing until it has been created', async () => {
  const job = await echoJob();
  await job.sendKeys(0, 'a');
  const missing = () => Promise.reject(new KeyGroupsError('NOT_FOUND', 'no such topic'));
  await expect(job.start({ client: sendingWith(missing) }).done).rejects.toThrow(coded('NOT_FOUND'));
  const member = job.start();
  await job.expectOutput(member, 'a');
  expect(member.handled).toEqual([]);
});

it('stops in time while Kafka takes no output, and sends it after the next start', async () => {
  const job = await echoJob();
  const errors = listenTo('keygroups:background-error');
  await job.sendKeys(0, 'a');
  const stuck = job.start({ client: sendingWith(() => new Promise(() => {})), stopTimeoutMs: 20 });
  await stuck.until(() => expect(stuck.handled).toHaveLength(1));
  await stuck.stop();
  expect(errors.map(({ task }) => task)).toContain(`send the output of ${job.topic}-0`);
  await job.expectOutput(job.start(), 'a');
});
