// What only a real broker refuses or forgets.
import kafkajs from 'kafkajs';
import { KeyGroupsError } from 'keygroups';
import type { ConsumerOptions, EmittedRecord } from 'keygroups/kafka';
import { expect, it } from 'vitest';
import { expectFailure, keygroups, parseLines } from '../../support/cli.js';
import { coded } from '../../support/coded.js';
import { freshJob, patchedClient } from '../../support/kafka-consumer.js';
import { eventually, freshTopic, testConnection } from '../../support/kafka.js';
import { readTopic } from '../../support/test-cluster.js';

const keysIn = async (topic: string) => (await readTopic(topic)).map(({ key }) => String(key)).join('');

/** It dies in its first transaction with records. */
const dying = (when: 'before' | 'after') =>
  patchedClient((real) => ({
    async producer(request) {
      const producer = await real.producer(request);
      return {
        progress: producer.progress,
        async send(records, progress) {
          if (records.length === 0 || when === 'after') await producer.send(records, progress);
          if (records.length > 0) throw new KeyGroupsError('CLOSED', 'crash');
        },
      };
    },
  }));

/** Leaves a checkpoint with one record for each key in its outbox. */
async function crashedJob(
  keys: string,
  when: 'before' | 'after',
  recordOf: (key: string) => EmittedRecord,
  shards = 1,
) {
  const job = await freshJob(1);
  await job.sendKeys(0, keys);
  const handler: ConsumerOptions['handler'] = ({ key }, _, { emit }) => emit(recordOf(String(key)));
  const crashing = job.start({ handler, shards, client: dying(when) });
  await crashing.until(() => expect(crashing.handled).toHaveLength(keys.length));
  await expect(crashing.stop()).rejects.toThrow('crash');
  return { job, start: () => job.start({ handler, checkpointIntervalMs: 50 }) };
}

it('refuses in the handler exactly what the broker would', async () => {
  const [job, { topic }] = await Promise.all([
    freshJob(1),
    freshTopic(1, {
      'max.message.bytes': '1000',
      'cleanup.policy': 'compact',
      'message.timestamp.before.max.ms': '86400000',
      'message.timestamp.after.max.ms': '3600000',
    }),
  ]);
  const record = {
    topic,
    key: Buffer.from('a'),
    value: Buffer.from('é'.repeat(462)),
    headers: { h: Buffer.from('12') },
  };
  const refused = [
    [{ value: Buffer.alloc(925) }, /needs 1001.*max.message.bytes/],
    [{ key: null }, /compacted/],
    [{ timestamp: Date.now() - 2 * 86_400_000 }, /before.max.ms/],
    [{ timestamp: Date.now() + 2 * 3_600_000 }, /after.max.ms/],
  ] as const;
  const connection = await testConnection();
  for (const [change] of refused) {
    const producer = await connection.producer({ id: job.group, topic, partition: 0 });
    await expect(producer.send([{ ...record, ...change }], 'x')).rejects.toThrow(coded('INVALID'));
  }

  await job.sendKeys(0, 'a');
  const member = job.start({
    outputTopics: [topic],
    handler(_, __, { emit }) {
      for (const [change, message] of refused)
        expect(() => emit({ ...record, ...change })).toThrow(coded('INVALID', message));
      for (const key of 'ab') emit({ ...record, key, value: String(record.value) });
    },
  });
  await member.until(() => expect(member.handled).toHaveLength(1));
  await member.stop();
  await expect.poll(() => keysIn(topic)).toBe('ab');
});

it('names a record that is stuck all the same, and sends the others once it is set aside', async () => {
  const [{ topic, admin }, doomed] = await Promise.all([freshTopic(1), freshTopic(1)]);
  const recordOf = (key: string) => ({
    topic: 'xy'.includes(key) ? doomed.topic : topic,
    key,
    value: key === 'L' ? 'long'.repeat(500) : '',
  });
  const { job, start } = await crashedJob('abLcxdye', 'before', recordOf, 4);
  const configEntries = [{ name: 'max.message.bytes', value: '1000' }];
  await admin.alterConfigs({
    validateOnly: false,
    resources: [{ type: kafkajs.ConfigResourceTypes.TOPIC, name: topic, configEntries }],
  });
  await admin.deleteTopics({ topics: [doomed.topic] });
  const connection = await testConnection();
  await eventually(async () => {
    expect((await connection.describe({ topic })).config).toMatchObject({ 'max.message.bytes': '1000' });
    await expect(connection.describe(doomed)).rejects.toThrow(coded('NOT_FOUND'));
  });

  const output = (...args: string[]) => keygroups(['output', job.store, ...args]);
  await expect(start().done).rejects.toThrow(/max.message.bytes.*--set-aside 0\.2 --force/);
  expect(
    parseLines((await output()).stdout)
      .map(({ key }) => key)
      .join(''),
  ).toBe('abLcxdye');
  expectFailure(await output('--set-aside', '0.2'), 2, /--force/);
  expect((await output('--set-aside', '0.9', '--force')).stderr).toMatch(/No waiting record matches "0.9"/);
  expect(parseLines((await output('--set-aside', '0.2', '--force')).stdout)).toMatchObject([recordOf('L')]);

  await expect(start().done).rejects.toThrow(coded('NOT_FOUND', /--set-aside 0\.4/));
  expect(parseLines((await output('--set-aside-topic', doomed.topic, '--force')).stdout)).toHaveLength(2);
  await start().until(async () => expect(await keysIn(topic)).toBe('abcde'));
});

it.each([
  ['sent', 'abc'],
  ['unsent', 'ababc'],
])('stops if Kafka has forgotten what was sent, until it is assumed %s', async (assumed, expected) => {
  const { topic, admin } = await freshTopic(1);
  const { job, start } = await crashedJob('ab', 'after', (key) => ({ topic, key, value: '' }));
  await eventually(async () => expect(await keysIn(topic)).toBe('ab'));
  const group = `${job.group}.output.${job.topic}-0`;
  await eventually(() => admin.deleteGroups([group]));

  await job.sendKeys(0, 'c');
  for (let tries = 0; tries < 2; tries++)
    await expect(start().done).rejects.toThrow(coded('INEXACT', new RegExp(`--assume ${assumed}`)));
  expect((await keygroups(['output', job.store, '--assume', assumed, '--force'])).code).toBe(0);
  await start().until(async () => expect(await keysIn(topic)).toContain('c'));
  expect(await keysIn(topic)).toBe(expected);
});
