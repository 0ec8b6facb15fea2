import type { ConsumerOptions } from 'keygroups/kafka';
import { expect, it } from 'vitest';
import { json, keygroups } from '../../support/cli.js';
import { coded } from '../../support/coded.js';
import { count, freshJob, patchedClient } from '../../support/kafka-consumer.js';
import { tempDir } from '../../support/temp-dir.js';
import { eventually, readTopic } from '../../support/test-cluster.js';
import { makeKafkaLog } from '../../support/changelog/kafka-log.js';

/** Partition 1 has a snapshot at offset 0, a commit after 'aab', and a member that failed on 'x'. */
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
  expect((await job.stored(1)).offset).toBe(0);
  return { job, log, changelog };
}

/** Like `json`, for a command that says which commit it reads. */
async function noted(args: string[]): Promise<unknown> {
  const { code, stdout, stderr } = await keygroups([...args, '--json']);
  expect({ code, stderr }).toEqual({ code: 0, stderr: expect.stringContaining('Reading checkpoint') });
  return JSON.parse(stdout);
}

it('lets the command read, check, copy and fix what a crash has left', async () => {
  const { job, changelog } = await crashed();
  const named = ['--changelog', `kafka://${process.env.KEYGROUPS_TEST_KAFKA}/${changelog.topic}`];
  expect(await noted(['get', job.store, 'counts', 'a', ...named])).toMatchObject({ value: 2, partition: 1 });
  const one = ['get', `${job.store}/${job.topic}-1`, 'counts', 'b'];
  expect(await keygroups([...one, ...named])).toMatchObject({
    stdout: '1\n',
    stderr: expect.stringMatching(/checkpoint \d+ and the \d commits? after it, with .*\/1 at 3/),
  });
  expect((await keygroups(one)).stderr).toMatch(/\/1 at 0; later commits may be in .*--changelog/);
  expect((await keygroups(['compact', job.store, '--force'])).stderr).toMatch(/a change would undo them/);
  expect((await json(['verify', job.store, ...named])).partitions[1].result.checkpoints.at(-1).replayed).toBe(
    true,
  );
  const to = tempDir();
  await noted(['copy', job.store, to, ...named]);
  expect((await json(['get', to, 'counts', 'a'])).value).toBe(2);

  await noted(['set', job.store, 'counts', 'a', '7', '--force', ...named]);
  const member = job.start({ changelog });
  await member.until(() => expect(member.handled).toEqual(['1@3']));
  await member.stop();
  expect(await job.stored(1)).toEqual({ offset: 4, counts: { a: 7, b: 1, x: 1 } });
});

it('loses neither a change by the command nor a commit of the job that it fences', async () => {
  const [job, log] = await Promise.all([freshJob(1), makeKafkaLog(1)]);
  const member = job.start({ changelog: { topic: log.topic.topic, commitIntervalMs: 10 } });
  await job.sendKeys(0, 'a');
  await member.until(async () => expect(await job.committedOffsets()).toEqual([1]));
  const named = ['--changelog', `kafka://${process.env.KEYGROUPS_TEST_KAFKA}/${log.topic.topic}`];
  await noted(['set', job.store, 'counts', 'a', '7', '--force', ...named]);
  await job.sendKeys(0, 'a');
  await member.until(async () => expect(await job.committedOffsets()).toEqual([2]));
  await member.stop();
  expect(await job.stored(0)).toEqual({ offset: 2, counts: { a: 8 } });
});

it('lets compaction remove the commits before its snapshots, and none after, whatever was aborted', async () => {
  const eager = { 'segment.ms': '50', 'min.cleanable.dirty.ratio': '0', 'min.compaction.lag.ms': '1' };
  const config = { ...eager, 'cleanup.policy': 'compact', 'delete.retention.ms': '1' };
  const [job, { topic: log }] = await Promise.all([freshJob(1), makeKafkaLog(1, config)]);
  let [storeIsDown, commits, sent] = [false, 0, 0];
  const options = {
    changelog: { topic: log.topic, commitIntervalMs: 10 },
    checkpointIntervalMs: 1,
    store: job.intercepted(({ name }) => {
      if (storeIsDown && name.startsWith('checkpoints/')) throw new Error('down');
    }),
    client: patchedClient((real) => ({
      async producer(request) {
        const producer = await real.producer(request);
        return { ...producer, send: (records) => producer.send(records).finally(() => commits++) };
      },
    })),
  };
  const member = job.start({
    ...options,
    handler: (message, backend) =>
      String(message.key) === 'x' ? expect.unreachable() : count(message, backend),
  });
  const commit = async (key: string) => {
    await job.sendKeys(0, key);
    sent++;
    await member.until(async () => expect(await job.committedOffsets()).toEqual([sent]));
  };
  for (let round = 0; round < 8; round++) {
    await commit('a');
    await member.until(async () => expect((await job.stored(0)).offset).toBe(sent));
  }
  storeIsDown = true;
  for (const key of 'bcdefghi') await commit(key);
  await job.sendKeys(0, 'x');
  await expect(member.done).rejects.toThrow(coded('HANDLER'));

  // Every key gets a later record that is aborted.
  const messages = (await readTopic(log.topic)).map(({ key }) => ({ key, value: null }));
  const transaction = await (await log.transactionalProducer()).transaction();
  await transaction.send({ topic: log.topic, messages });
  await transaction.abort();
  await eventually(async () => {
    await log.send([{ partition: 0, key: 'rolls the segment', value: '' }]);
    const left = (await readTopic(log.topic)).filter(({ key }) => key![0] === 0xff);
    expect(new Set(left.map(({ key }) => String(key))).size).toBe(left.length);
    expect(left.length).toBeLessThan(commits);
  });
  storeIsDown = false;
  const next = job.start(options);
  await next.until(() => expect(next.handled).toEqual([`0@${sent}`]));
  await next.stop();
  expect((await job.stored(0)).counts).toEqual({
    a: 8,
    b: 1,
    c: 1,
    d: 1,
    e: 1,
    f: 1,
    g: 1,
    h: 1,
    i: 1,
    x: 1,
  });
});

it('refuses a changelog topic that is the input, is missing or is too narrow', async () => {
  const [job, narrow] = await Promise.all([freshJob(2), makeKafkaLog(1)]);
  for (const topic of [job.topic, 'no-such-topic', narrow.topic.topic])
    await expect(job.start({ changelog: { topic } }).done).rejects.toThrow(
      coded('INVALID', new RegExp(topic)),
    );
});
