import { expect, it } from 'vitest';
import { freshJob, gate, patchedClient } from '../../support/kafka-consumer.js';

it('checkpoints early, sends a MiB at a time, and stops reading while too much output waits', async () => {
  const job = await freshJob(1);
  const { topic } = await freshJob(1);
  const total = 2500;
  await job.sendKeys(0, 'a'.repeat(total));
  const accepting = gate();
  const sent: number[][] = [];
  const client = patchedClient(() => ({
    producer: async () => ({
      progress: undefined,
      async send(records) {
        if (records.length === 0) return;
        sent.push(records.map(({ key }) => Number(key)));
        await accepting.passed;
      },
    }),
  }));
  const value = Buffer.alloc(64 * 1024);
  const member = job.start({
    client,
    handler: ({ offset }, _, { emit }) => emit({ topic, key: String(offset), value }),
  });
  await member.until(() => expect([sent.length, member.handled.length > 2048]).toEqual([1, true]));
  await new Promise((resolve) => setTimeout(resolve, 300));
  expect(member.handled.length).toBeLessThan(total);

  accepting.open();
  await member.until(() => expect(member.handled).toHaveLength(total));
  await member.stop();
  expect(sent.flat()).toEqual([...Array(total).keys()]);
  expect(Math.max(...sent.map(({ length }) => length))).toBe(16);
});
