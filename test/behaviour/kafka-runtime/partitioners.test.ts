import { crc32 } from 'node:zlib';
import type { Backend } from 'keygroups';
import { describe, expect, it } from 'vitest';
import { checkPartitioner } from '../../../src/kafka/partitioners.js';
import { coded } from '../../support/coded.js';
import { freshJob, type TestMember } from '../../support/kafka-consumer.js';
import { clusterTopic } from '../../support/test-cluster.js';

const KEYS = Array.from({ length: 100 }, (_, at) => `key-${at}`);
const PRODUCERS = {
  java: checkPartitioner('java'),
  platformatic: checkPartitioner('platformatic'),
  librdkafka: (key: Buffer, count: number) => crc32(key) % count,
  own: (key: Buffer, count: number) => key.at(-1)! % count,
};

/** For three partitions, where all four differ. */
const placed = (producer: keyof typeof PRODUCERS, keys = KEYS) =>
  keys.map((key) => ({ key, partition: PRODUCERS[producer](Buffer.from(key), 3) }));
const countOf = (key: string) => (backend: Backend) => backend.value<number>('counts').get(key);
const countsAt = (member: TestMember) => Promise.all(KEYS.map((key) => member.query(key, countOf(key))));
const each = (count: number) => KEYS.map(() => count);

async function handled(member: TestMember, messages: number): Promise<TestMember> {
  await member.until(() => expect(member.handled).toHaveLength(messages));
  return member;
}

describe('a query', () => {
  it.each([
    ['platformatic', undefined],
    ['librdkafka', 'java'],
  ] as const)(
    'follows %s, told %s, and remembers it when the messages are gone',
    async (producer, partitioner) => {
      const job = await freshJob(3);
      const messages = placed(producer);
      await job.send(messages);
      const first = await handled(job.start({ partitioner }), 100);
      expect(await countsAt(first)).toEqual(each(1));
      await first.stop();
      for (const at of [0, 1, 2])
        await job.deleteBefore(at, messages.filter((one) => one.partition === at).length);
      expect(await countsAt(job.start({ partitioner }))).toEqual(each(1));
    },
  );

  it('looks at the log when the member has seen no key', async () => {
    const job = await freshJob(3);
    await job.send(placed('librdkafka'));
    const member = job.start({
      startFrom: 'latest',
      onOpen: (backend, { partition }) => backend.value('counts').set('partition', partition),
    });
    const found = await Promise.all(KEYS.map((key) => member.query(key, countOf('partition'))));
    expect(found).toEqual(placed('librdkafka').map(({ partition }) => partition));
  });

  it('is refused for an unknown partitioner, which the job runs on, until that is given', async () => {
    const job = await freshJob(3);
    await job.send(placed('own'));
    const first = await handled(job.start(), 100);
    await expect(first.query('key-1', countOf('key-1'))).rejects.toThrow(coded('INVALID', /as partitioner/));
    await first.stop();
    expect(await countsAt(job.start({ partitioner: PRODUCERS.own }))).toEqual(each(1));
  });

  it('is refused after a stray message, until told to overlook it', async () => {
    const job = await freshJob(3);
    const [stray] = placed('java', ['stray']);
    await job.send([...placed('java'), { key: 'stray', partition: (stray!.partition + 1) % 3 }]);
    const first = await handled(job.start(), 101);
    await expect(countsAt(first)).rejects.toThrow(coded('INVALID', /onPartitionerMismatch/));
    await first.stop();
    expect(await countsAt(job.start({ partitioner: 'java', onPartitionerMismatch: 'continue' }))).toEqual(
      each(1),
    );
  });
});

describe('a join', () => {
  const others = KEYS.map((key) => `other-${key}`);

  it.each([
    ['no key in common', others],
    ['few keys', KEYS.slice(0, 8)],
  ])('is refused for topics that differ and have %s, unless told to go on', async (_, keys) => {
    const [job, other] = await Promise.all([freshJob(3), clusterTopic(3)]);
    await job.send(placed('java', KEYS.slice(0, keys.length)));
    await other.send(placed('platformatic', keys));
    const topics = [job.topic, other.topic];
    const first = job.start({ topics });
    await expect(first.done).rejects.toThrow(coded('INVALID', /different partitioners/));
    await expect(job.start({ topics }).done).rejects.toThrow(coded('INVALID', /different partitioners/));
    const told = job.start({ topics, onPartitionerMismatch: 'continue' });
    await told.until(() => {
      const { ready, partitions } = told.status();
      expect([ready, told.handled.length > 0, partitions.map(({ lag }) => lag)]).toEqual([
        true,
        true,
        [0, 0, 0],
      ]);
    });
  });

  it('runs once the topic that differs has been copied to a new one', async () => {
    const [job, other, copy] = await Promise.all([freshJob(3), clusterTopic(3), clusterTopic(3)]);
    await Promise.all([
      job.send(placed('java')),
      other.send(placed('librdkafka')),
      copy.send(placed('java')),
    ]);
    await expect(job.start({ topics: [job.topic, other.topic] }).done).rejects.toThrow(
      coded('INVALID', /copy one/),
    );
    const member = job.start({ topics: [job.topic, copy.topic], store: `${job.store}/new` });
    await handled(member, 200);
    expect(await countsAt(member)).toEqual(each(2));
  });

  it('runs on any partitioner that its topics share', async () => {
    const [job, other] = await Promise.all([freshJob(3), clusterTopic(3)]);
    await Promise.all([job.send(placed('own')), other.send(placed('own', [...KEYS, ...others]))]);
    await handled(job.start({ topics: [job.topic, other.topic] }), 300);
  });
});
