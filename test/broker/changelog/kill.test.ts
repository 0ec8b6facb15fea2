import { expect, it } from 'vitest';
import { eventually } from '../../support/kafka.js';
import { makeKafkaLog } from '../../support/changelog/kafka-log.js';
import { killLoop } from '../../support/changelog/kill-loop.js';
import { connect } from '../../support/changelog/rig.js';

it('loses and repeats nothing on a topic that is being compacted', async () => {
  const config = { 'cleanup.policy': 'compact', 'segment.ms': '200', 'min.cleanable.dirty.ratio': '0' };
  const { changelog, topic, reconfigure } = await makeKafkaLog(2, config);
  const log = await connect(changelog);
  await killLoop(17, topic.topic, async () => {
    await reconfigure({ ...config, 'min.compaction.lag.ms': '4000' });
    await eventually(async () => expect((await log.read(0, await log.bounds(0)))!.compacted).toBe(true));
  });
}, 600_000);
