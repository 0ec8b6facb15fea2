import { readCheckpoint } from 'keygroups';
import type { ConsumerOptions } from 'keygroups/kafka';
import { expect, it } from 'vitest';
import { json } from '../../support/cli.js';
import { coded } from '../../support/coded.js';
import { count, freshJob } from '../../support/kafka-consumer.js';
import { tempDir } from '../../support/temp-dir.js';
import { makeKafkaLog } from '../../support/changelog/kafka-log.js';

/** Partition 1 has a snapshot at offset 0, a light checkpoint after 'aab', and a member that failed on 'x'. */
async function crashed() {
  const [job, log] = await Promise.all([freshJob(2), makeKafkaLog(2)]);
  const changelog = { topic: log.topic.topic, commitIntervalMs: 10 };
  const handler: ConsumerOptions['handler'] = (message, backend) => {
    count(message, backend);
    if (String(message.key) === 'x') throw new Error('crash');
  };
  const member = job.start({ changelog, handler });
  await member.until(() => expect(member.seen('checkpointed')).toContain(1));
  await job.sendKeys(1, 'aab');
  await member.until(async () => expect((await job.committedOffsets())[1]).toBe(3));
  await job.sendKeys(1, 'x');
  await expect(member.done).rejects.toThrow(coded('HANDLER'));
  expect(await readCheckpoint(`${job.store}/${job.topic}-1`)).toHaveProperty('snapshotId');
  return { job, log, changelog };
}

it('resumes from a light checkpoint, and stops on a snapshot that needs no changelog', async () => {
  const { job, changelog } = await crashed();
  await expect(job.start().done).rejects.toThrow(coded('INVALID', /is light/));
  const member = job.start({ changelog });
  await member.until(async () => expect((await job.committedOffsets())[1]).toBe(4));
  await job.sendKeys(1, 'a');
  await member.until(async () => expect((await job.committedOffsets())[1]).toBe(5));
  await member.stop();
  expect(member.handled).toEqual(['1@3', '1@4']);
  expect(await job.stored(1)).toEqual({ offset: 5, counts: { a: 3, b: 1, x: 1 } });
});

it('lets the command read, check, copy and fix what a crash has left', async () => {
  const { job, changelog } = await crashed();
  const named = ['--changelog', `kafka://${process.env.KEYGROUPS_TEST_KAFKA}/${changelog.topic}`];
  expect(await json(['get', job.store, 'counts', 'a', ...named])).toMatchObject({ value: 2, partition: 1 });
  expect((await json(['get', `${job.store}/${job.topic}-1`, 'counts', 'b', ...named])).value).toBe(1);
  expect((await json(['verify', job.store, ...named])).partitions[1].result.checkpoints.at(-1).replayed).toBe(
    true,
  );
  const to = tempDir();
  await json(['copy', job.store, to, ...named]);
  expect((await json(['get', to, 'counts', 'a'])).value).toBe(2);

  await json(['set', job.store, 'counts', 'a', '7', '--force', ...named]);
  const member = job.start({ changelog });
  await member.until(() => expect(member.handled).toEqual(['1@3']));
  await member.stop();
  expect(await job.stored(1)).toEqual({ offset: 4, counts: { a: 7, b: 1, x: 1 } });
});

it('takes a snapshot each checkpoint interval, even of a partition that has gone quiet', async () => {
  const [job, log] = await Promise.all([freshJob(1), makeKafkaLog(1)]);
  const member = job.start({
    changelog: { topic: log.topic.topic, commitIntervalMs: 10 },
    checkpointIntervalMs: 500,
  });
  await member.until(() => expect(member.seen('checkpointed')).toContain(0));
  await job.sendKeys(0, 'aab');
  await member.until(async () => expect(await job.stored(0)).toEqual({ offset: 3, counts: { a: 2, b: 1 } }));
});

it.each([
  { onInexact: 'snapshot', handled: ['1@0', '1@1', '1@2', '1@3'], counts: { a: 2, b: 1, x: 1 } },
  { onInexact: 'best-effort', handled: ['1@3'], counts: { x: 1 } },
] as const)('stops when the log has lost a commit, unless onInexact is $onInexact', async (row) => {
  const { job, log, changelog } = await crashed();
  await log.dropBefore(1, -1); // To its end.
  await expect(job.start({ changelog }).done).rejects.toThrow(coded('INEXACT'));
  const member = job.start({ changelog: { ...changelog, onInexact: row.onInexact } });
  await member.until(() => expect(member.handled).toEqual(row.handled));
  await member.stop();
  expect(await job.stored(1)).toEqual({ offset: 4, counts: row.counts });
});

it('refuses a changelog topic that is the input, is missing or is too narrow', async () => {
  const [job, narrow] = await Promise.all([freshJob(2), makeKafkaLog(1)]);
  for (const topic of [job.topic, 'no-such-topic', narrow.topic.topic])
    await expect(job.start({ changelog: { topic } }).done).rejects.toThrow(
      coded('INVALID', new RegExp(topic)),
    );
});
