import { describe, expect, it } from 'vitest';
import { freshJob, listenTo } from '../../support/kafka-consumer.js';
import { tempDir } from '../../support/temp-dir.js';

describe('a member with a store of its own', () => {
  it('is refused while the group runs, and joins with the shared store', async () => {
    const job = await freshJob(2);
    await job.sendKeys(1, 'ab');
    const first = job.start();
    await first.until(() => expect(first.handled).toHaveLength(2));

    const stranger = job.start({ store: tempDir() });
    await expect(stranger.until(() => expect(stranger.seen('assigned')).not.toEqual([]))).rejects.toThrow();
    await expect(stranger.done).rejects.toMatchObject({
      code: 'INVALID',
      message: expect.stringContaining('another store'),
    });
    expect(first.seen('released')).toEqual([]);

    const second = job.start({ store: `file://${job.store}` });
    await second.until(() => expect(second.open()).toHaveLength(1));
    expect(second.handled).toEqual([]);
  });

  it('reprocesses the topic once the group has stopped', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'ab');
    for (const store of [job.store, tempDir()]) {
      const member = job.start({ store });
      await member.until(() => expect(member.handled).toEqual(['0@0', '0@1']));
      await member.stop();
    }
  });
});

it('reports nothing while members join and leave a busy job', async () => {
  const job = await freshJob(4);
  const [errors, retries] = [listenTo('keygroups:background-error'), listenTo('keygroups:retry')];
  const busy = { checkpointIntervalMs: 5, advertise: 'here' };
  const first = job.start(busy);
  const feed = () => job.send([0, 1, 2, 3].map((partition) => ({ partition, key: 'a' })));
  const untilOpen = (member: typeof first, count: number) =>
    member.until(() => feed().then(() => expect(member.open()).toHaveLength(count)));
  for (let round = 0; round < 3; round++) {
    await untilOpen(first, 4);
    const second = job.start(busy);
    await untilOpen(second, 2);
    await second.stop();
  }
  await first.stop();
  expect([...errors, ...retries]).toEqual([]);
});
