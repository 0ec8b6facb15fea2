import { kafkaChangelog } from 'keygroups/kafka';
import { describe, expect, it } from 'vitest';
import { coded } from '../../support/coded.js';
import { eventually, freshTopic, testClient } from '../../support/kafka.js';
import { behaviour } from '../../support/changelog/behaviour.js';
import { conformance } from '../../support/changelog/conformance.js';
import { makeKafkaLog } from '../../support/changelog/kafka-log.js';
import { connect, LOG_ID, Rig } from '../../support/changelog/rig.js';

describe('conformance', () => conformance(makeKafkaLog));
describe('backends', () => behaviour(makeKafkaLog));

describe('kafkaChangelog', () => {
  it('refuses a topic that is missing, compacted without a lag, or used for something else', async () => {
    const client = testClient();
    const [eager, used] = [await freshTopic(1, { 'cleanup.policy': 'compact' }), await freshTopic(1)];
    await used.send([{ key: 'a', value: 'b' }]);
    const refusals = [
      [{ topic: 'no-such-topic' }, /create it/],
      [{ topic: eager.topic }, /min.compaction.lag.ms/],
      [{ topic: used.topic }, /not a changelog/],
      [{ topic: used.topic, partition: 1 }, /no partition 1/],
    ] as const;
    for (const [options, message] of refusals)
      await expect(connect(kafkaChangelog({ client, ...options }), LOG_ID)).rejects.toThrow(
        coded('INVALID', message),
      );
    expect(await used.admin.fetchTopicOffsets(used.topic)).toMatchObject([{ high: '1' }]);
  });

  it('keeps its id when retention takes the marker', async () => {
    const { changelog, dropBefore } = await makeKafkaLog(2);
    await (await connect(changelog, LOG_ID)).append(1, [{ key: Buffer.of(0, 100), value: undefined }]);
    await dropBefore(0, 1);
    expect((await connect(changelog, 'b'.repeat(32))).id).toBe(LOG_ID);
  });

  it('commits a value that was too large once the limit is raised', async () => {
    const { changelog, reconfigure } = await makeKafkaLog(1, { 'max.message.bytes': '20000' });
    const rig = new Rig(changelog);
    const run = await rig.start();
    await run.snapshot();
    const values = { large: 'x'.repeat(30_000) };
    await expect(run.write(values).light()).rejects.toThrow(coded('INVALID', /max.message.bytes/));
    await reconfigure({ 'max.message.bytes': '100000' });
    await eventually(() => run.light());
    expect((await rig.peek()).values).toEqual(values);
  });

  it('restores after the topic has gained partitions, and spreads over them', async () => {
    const { changelog, topic } = await makeKafkaLog(1);
    const rig = new Rig(changelog);
    const run = await rig.start();
    await run.snapshot();
    await run.write({ a: 1, b: 1, c: 1 }).light();
    await topic.admin.createPartitions({ topicPartitions: [{ topic: topic.topic, count: 3 }] });
    await eventually(async () => expect((await connect(changelog)).partitions).toBe(3));
    const next = await rig.start();
    await next.light();
    await next.write({ b: 2, d: 2 }).light();
    expect((await rig.peek({ cleanStart: true })).values).toEqual({ a: 1, b: 2, c: 1, d: 2 });
  });
});
