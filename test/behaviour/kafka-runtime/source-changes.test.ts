import { join } from 'node:path';
import { type Json, openBackend, openJob } from 'keygroups';
import type { KafkaClient } from 'keygroups/kafka';
import { describe, expect, it } from 'vitest';
import { freshJob, gate, patchedClient, type TestJob } from '../../support/kafka-consumer.js';
import { tempDir } from '../../support/temp-dir.js';
import { clusterClient, memoryCluster, onBroker } from '../../support/test-cluster.js';

const failure = (code: string, message: RegExp) => ({ code, message: expect.stringMatching(message) });

async function jobAtOffsetOne(): Promise<TestJob> {
  const job = await freshJob(1);
  await job.sendKeys(0, 'a');
  const member = job.start();
  await member.until(() => expect(member.handled).toHaveLength(1));
  await member.stop();
  return job;
}

async function seed(job: TestJob, offsets: Record<string, string>, meta?: Json): Promise<void> {
  const store = join(job.store, `${job.topic}-0`);
  const writer = await openJob({ store });
  const backend = await openBackend({ store, dir: tempDir(), shards: 1 });
  backend.value('counts').set('a', 100);
  await writer.checkpoint([backend], { offsets, meta });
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
    const member = job.start({ client: clusterClient({ tinyReads: true }), handler: () => slow.passed });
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

// The clients' own tests have the election on real brokers.
describe.skipIf(onBroker)('a log that an unclean election cut off, and that has grown again', () => {
  it('is out of range, also after a restart, while a clean election is not', async () => {
    const job = await jobAtOffsetOne();
    const log = memoryCluster.log({ topic: job.topic, partition: 0 });
    log.electLeader();
    await job.sendKeys(0, 'bc');
    const member = job.start();
    await member.until(() => expect(member.handled).toEqual(['0@1', '0@2']));
    await member.stop();

    log.electLeader(2);
    await job.sendKeys(0, 'xyz');
    const strict = job.start();
    await expect(strict.done).rejects.toMatchObject(failure('NOT_FOUND', /truncated at offset 2/));
    expect(strict.handled).toEqual([]);
    const lenient = job.start({ onOffsetOutOfRange: 'latest', checkpointIntervalMs: 20 });
    await lenient.until(async () => expect(await job.committedOffsets()).toEqual([5]));
    expect(lenient.seen('reset')).toEqual([0]);
  });
});

describe('a topic that was deleted and created again', () => {
  const refusal = failure('NOT_FOUND', /created again.*new store.*onOffsetOutOfRange/);

  it('is refused however long it grows, until one of the remedies is taken', async () => {
    const job = await jobAtOffsetOne();
    await job.recreate();
    for (const keys of ['', 'b', 'cd']) {
      if (keys) await job.sendKeys(0, keys);
      const member = job.start();
      await expect(member.done).rejects.toMatchObject(refusal);
      expect(member.handled).toEqual([]);
    }
    for (const remedy of [{ store: tempDir() }, { onOffsetOutOfRange: 'earliest' } as const]) {
      const member = job.start(remedy);
      await member.until(() => expect(member.handled).toEqual(['0@0', '0@1', '0@2']));
      await member.stop();
    }
    await job.sendKeys(0, 'e');
    const strict = job.start();
    await strict.until(() => expect(strict.handled).toEqual(['0@3']));
    await strict.stop();
    expect((await job.stored(0)).counts).toEqual({ a: 1, b: 1, c: 1, d: 1, e: 1 });
  });

  it('is refused by a job that is running through a backlog', async () => {
    const job = await freshJob(1);
    for (const key of 'abc') await job.sendKeys(0, key);
    const recreated = gate();
    const client = patchedClient(
      (real) => ({
        async read(request) {
          if (request.offset > 0n) await recreated.passed;
          return real.read(request);
        },
        // The group must not be what notices.
        async join(request) {
          const { signal } = new AbortController();
          return { ...(await real.join(request)), revoked: signal, lost: signal };
        },
      }),
      clusterClient({ tinyReads: true }),
    );
    const member = job.start({ client });
    await member.until(() => expect(member.handled).toEqual(['0@0']));
    await job.recreate();
    for (const key of 'xyz') await job.sendKeys(0, key);
    recreated.open();
    await expect(member.done).rejects.toMatchObject(refusal);
    await expect(job.start().done).rejects.toMatchObject(refusal);
    expect(await job.stored(0)).toEqual({ offset: 1, counts: { a: 1 } });
  });
});

describe('a changed partition count', () => {
  const refusal = failure('INVALID', /has 2 partitions, but had 1.*onPartitionCountChange/);

  it('stops a running consumer', async () => {
    const job = await freshJob(1);
    const member = job.start();
    await member.until(() => expect(member.seen('checkpointed')).toEqual([0]));
    await job.grow(2);
    await expect(member.done).rejects.toMatchObject(refusal);
  });

  it('handles no message that was sent after the growth, however late the group hears of it', async () => {
    const job = await freshJob(1);
    const client = patchedClient((real) => ({
      async join(request) {
        const { signal } = new AbortController();
        return { ...(await real.join(request)), revoked: signal, lost: signal };
      },
    }));
    const member = job.start({ client });
    await job.sendKeys(0, 'a');
    await member.until(() => expect(member.handled).toEqual(['0@0']));
    await job.grow(2);
    await job.sendKeys(0, 'b');
    await expect(member.done).rejects.toMatchObject(refusal);
    expect(member.handled).toEqual(['0@0']);
    expect(await job.stored(0)).toEqual({ offset: 1, counts: { a: 1 } });
  });

  it('stops a member that has only the new partition', async () => {
    const job = await jobAtOffsetOne();
    await job.grow(2);
    const client: KafkaClient = {
      async connect() {
        const connection = await clusterClient().connect();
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
    await job.grow(2);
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

  it('keeps its guards through checkpoints that others make, whatever their meta', async () => {
    const job = await jobAtOffsetOne();
    const store = join(job.store, `${job.topic}-0`);
    for (const meta of [undefined, 'mine']) {
      const writer = await openJob({ store, retain: 1 });
      const backend = await openBackend({ store, dir: tempDir() });
      expect((await writer.checkpoint([backend], { meta })).handles[0]!.meta).toBe(meta);
      await backend.close();
      await writer.close();
    }
    const renamed = job.start({ group: `${job.group}-renamed` });
    await expect(renamed.done).rejects.toMatchObject(failure('INVALID', /onGroupChange/));
    await job.grow(2);
    await expect(job.start().done).rejects.toMatchObject(failure('INVALID', /onPartitionCountChange/));
  });

  it('goes on from a checkpoint that names only the group and the partition count', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'aa');
    await seed(job, { [`${job.topic}/0`]: '1' }, { kafka: { group: job.group, partitionCount: 1 } });
    await expect(job.start({ group: 'other' }).done).rejects.toMatchObject(
      failure('INVALID', /onGroupChange/),
    );
    const member = job.start();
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
