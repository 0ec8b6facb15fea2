import { join } from 'node:path';
import { openBackend, openJob } from 'keygroups';
import type { KafkaClient } from 'keygroups/kafka';
import { describe, expect, it } from 'vitest';
import { freshJob, gate, type TestJob } from '../support/kafka-consumer.js';
import { eventually, testClient } from '../support/kafka.js';
import { tempDir } from '../support/temp-dir.js';

const failure = (code: string, message: RegExp) => ({ code, message: expect.stringMatching(message) });

async function jobAtOffsetOne(): Promise<TestJob> {
  const job = await freshJob(1);
  await job.sendKeys(0, 'a');
  const member = job.start();
  await member.until(() => expect(member.handled).toHaveLength(1));
  await member.stop();
  return job;
}

async function seed(job: TestJob, offsets: Record<string, string>): Promise<void> {
  const store = join(job.store, `${job.topic}-0`);
  const writer = await openJob({ store });
  const backend = await openBackend({ store, dir: tempDir(), shards: 1 });
  backend.value('counts').set('a', 100);
  await writer.checkpoint([backend], { offsets });
  await backend.close();
  await writer.close();
}

describe('an offset outside the log', () => {
  it('is NOT_FOUND once retention has passed it', async () => {
    const job = await jobAtOffsetOne();
    await job.sendKeys(0, 'bc');
    await job.deleteBefore(0, 2);
    const member = job.start();
    await expect(member.done).rejects.toMatchObject(
      failure('NOT_FOUND', /offset 1.*from 2 to 3.*onOffsetOutOfRange/),
    );
    expect(member.handled).toEqual([]);
    expect(await job.stored(0)).toEqual({ offset: 1, counts: { a: 1 } });
  });

  it('is NOT_FOUND when retention overtakes a running consumer', async () => {
    const job = await freshJob(1);
    for (const key of 'abcde') await job.sendKeys(0, key);
    const slow = gate();
    const member = job.start({ client: testClient({ maxBytesPerPartition: 1 }), handler: () => slow.passed });
    await member.until(() => expect(member.handled).toHaveLength(1));
    await job.deleteBefore(0, 4);
    slow.open();
    await expect(member.done).rejects.toMatchObject(failure('NOT_FOUND', /deleted unread/));
    expect(member.handled).not.toContain('0@4');
  });

  it('is NOT_FOUND beyond the end', async () => {
    const job = await freshJob(1);
    await seed(job, { [`${job.topic}/0`]: '9' });
    await expect(job.start().done).rejects.toMatchObject(failure('NOT_FOUND', /truncated/));
  });

  it.each([
    ['earliest', { a: 1, c: 1 }],
    ['latest', { a: 1 }],
  ] as const)('goes on from the %s offset on request', async (onOffsetOutOfRange, counts) => {
    const job = await jobAtOffsetOne();
    await job.sendKeys(0, 'bc');
    await job.deleteBefore(0, 2);
    const member = job.start({ onOffsetOutOfRange, checkpointIntervalMs: 20 });
    await member.until(async () => expect(await job.committedOffsets()).toEqual([3]));
    expect(await job.stored(0)).toEqual({ offset: 3, counts });
    expect(member.seen('reset')).toEqual([0]);
  });

  it('does not arise for a new job, which starts where the log does', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'abc');
    await job.deleteBefore(0, 2);
    const member = job.start();
    await member.until(() => expect(member.handled).toEqual(['0@2']));
  });
});

describe('a changed partition count', () => {
  const refusal = failure('INVALID', /has 2 partitions, but had 1.*onPartitionCountChange/);

  async function grow({ admin, topic }: TestJob): Promise<void> {
    await admin.createPartitions({ topicPartitions: [{ topic, count: 2 }] });
    await eventually(async () => expect(await admin.fetchTopicOffsets(topic)).toHaveLength(2));
  }

  it('stops a running consumer', async () => {
    const job = await freshJob(1);
    const member = job.start();
    await member.until(() => expect(member.seen('checkpointed')).toEqual([0]));
    await grow(job);
    await expect(member.done).rejects.toMatchObject(refusal);
  });

  it('stops a member that has only the new partition', async () => {
    const job = await jobAtOffsetOne();
    await grow(job);
    const client: KafkaClient = {
      async connect() {
        const connection = await testClient().connect();
        return {
          ...connection,
          join: async (request) => ({ ...(await connection.join(request)), partitions: [1] }),
        };
      },
    };
    await expect(job.start({ client }).done).rejects.toMatchObject(refusal);
  });

  it('is accepted on request, once and for all', async () => {
    const job = await jobAtOffsetOne();
    await grow(job);
    const accepting = job.start({ onPartitionCountChange: 'continue' });
    await accepting.until(() => expect(accepting.open()).toEqual([0, 1]));
    await accepting.stop();
    await job.sendKeys(0, 'a');
    const strict = job.start();
    await strict.until(() => expect(strict.handled).toEqual(['0@1']));
  });
});

describe("somebody else's state", () => {
  it("refuses another group's, except on request", async () => {
    const job = await jobAtOffsetOne();
    const group = `${job.group}-renamed`;
    await expect(job.start({ group }).done).rejects.toMatchObject(failure('INVALID', /onGroupChange/));
    await job.sendKeys(0, 'a');
    const member = job.start({ group, onGroupChange: 'continue' });
    await member.until(() => expect(member.handled).toEqual(['0@1']));
  });

  it('refuses a checkpoint that has no offset for the partition', async () => {
    const job = await freshJob(1);
    await seed(job, { 'other/0': '1' });
    await expect(job.start().done).rejects.toMatchObject(failure('INVALID', /no offset/));
  });

  it('takes over state that was seeded with an offset', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'aa');
    await seed(job, { [`${job.topic}/0`]: '1' });
    const member = job.start();
    await member.until(() => expect(member.handled).toEqual(['0@1']));
    await member.stop();
    expect(await job.stored(0)).toEqual({ offset: 2, counts: { a: 101 } });
  });
});
