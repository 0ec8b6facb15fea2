import { setTimeout as sleep } from 'node:timers/promises';
import type { ConsumerOptions } from 'keygroups/kafka';
import { describe, expect, it } from 'vitest';
import { freshJob } from '../../support/kafka-consumer.js';
import { clusterTopic } from '../../support/test-cluster.js';

const [MINUTE, HOUR] = [60_000, 3_600_000];

/** Says of each order whether it was paid within a minute, with `onTick` as the manual has it. */
async function shop() {
  const [job, payments] = await Promise.all([freshJob(1), clusterTopic(1)]);
  const results: string[] = [];
  const ticks: boolean[] = [];
  const options: Partial<ConsumerOptions> = {
    topics: [job.topic, payments.topic],
    tickIntervalMs: 5,
    async handler({ topic, key, timestamp }, backend) {
      const [id, due] = [String(key), backend.value<number>('due')];
      await sleep(10); // Ticks come in between.
      if (!id.startsWith('order')) return;
      if (topic === job.topic)
        return backend.timers('deadlines').set(
          id,
          due.update(id, () => timestamp + MINUTE),
        );
      backend.timers('deadlines').delete(id, due.get(id)!);
      results.push(`${id} paid`);
    },
    onTick(backend, { caughtUp, streamTime }) {
      ticks.push(caughtUp);
      for (const { key } of backend.timers<string>('deadlines').due(caughtUp ? Date.now() : streamTime))
        results.push(`${key} unpaid`);
    },
  };
  return { orders: job, payments, results, ticks, start: () => job.start(options) };
}

it('is not caught up, and lets no other input run ahead, while a payment is behind an open transaction', async () => {
  const { orders, payments, results, ticks, start } = await shop();
  const then = Date.now() - HOUR;
  await orders.send([
    { key: 'order-1', timestamp: then },
    { key: 'later', timestamp: then + 10 * MINUTE },
  ]);
  await payments.sendInTransaction([{ key: 'other', timestamp: then + 1 }], 'commit', async () => {
    await payments.send([{ key: 'order-1', timestamp: then + 2 }]);
    await start().until(() => expect(ticks.length).toBeGreaterThan(5));
    expect([results, ticks.includes(true)]).toEqual([[], false]);
  });
  await expect.poll(() => ticks.at(-1), { timeout: 60_000 }).toBe(true);
  expect(results).toEqual(['order-1 paid']);
});

describe('a timestamp that is ahead of the clock', () => {
  it.each(['orders', 'payments'] as const)('times out no order when it is among the %s', async (where) => {
    const job = await shop();
    const then = Date.now() - HOUR;
    await job.orders.send([{ key: 'order-1', timestamp: then }]);
    await job[where].send([{ key: 'wrong', timestamp: Date.now() + 50 * MINUTE }]);
    await job.payments.send([{ key: 'order-1', timestamp: then + 1 }]);
    await job.orders.send(
      Array.from({ length: 20 }, () => ({ key: 'later', timestamp: then + 10 * MINUTE })),
    );
    let streamTime = 0;
    const member = job.start();
    await member.until(() => expect([member.handled.length, job.ticks.at(-1)]).toEqual([23, true]));
    await member.stop();
    expect(job.results).toEqual(['order-1 paid']);
    const next = job.orders.start({
      topics: [job.orders.topic, job.payments.topic],
      onOpen: (_, context) => (streamTime = context.streamTime),
    });
    await next.until(() => expect(streamTime).toBe(then + 10 * MINUTE));
  });

  it("counts once the job's own clock has reached it", async () => {
    const job = await freshJob(1);
    const ahead = Date.now() + 50 * MINUTE;
    let clock = 0;
    const times: number[] = [];
    await job.send([{ key: 'k', timestamp: ahead }]);
    const member = job.start({
      now: () => clock,
      tickIntervalMs: 5,
      handler: (_, __, { streamTime }) => times.push(streamTime),
      onTick: (_, { streamTime }) => streamTime > 0 && times.length === 1 && times.push(streamTime),
    });
    await member.until(() => expect(times).toEqual([0]));
    clock = ahead + 1;
    await member.until(() => expect(times).toEqual([0, ahead]));
    await job.send([{ key: 'k', timestamp: clock }]);
    await member.until(() => expect(times).toEqual([0, ahead, clock]));
  });
});

describe('expiry by event time', () => {
  let watermark = 0;
  it.each<[string, ConsumerOptions['now']]>([
    ["each partition's stream time", ({ streamTime }) => streamTime],
    ['a variable that the handler sets', () => watermark],
  ])('sweeps no partition by the time of another, with %s', async (_, now) => {
    const job = await freshJob(2);
    const counts: number[] = [];
    const member = job.start({
      now,
      handler({ key, timestamp }, backend) {
        watermark = timestamp;
        counts.push(
          backend.value<number>('counts', { ttlMs: MINUTE }).update(String(key), (count = 0) => count + 1),
        );
      },
    });
    const send = async (partition: number, key: string, timestamp: number) => {
      const before = counts.length;
      await job.send([{ partition, key, timestamp }]);
      await member.until(() => expect(counts.length).toBe(before + 1));
    };
    await send(0, 'slow', 1000);
    await send(1, 'old', 1000);
    await send(1, 'fast', HOUR);
    await member.until(() => expect(member.backends.get(1)![0]!.stats().keysExpired).toBe(1));
    await sleep(1100); // The longest pause of the other partition's sweep.
    await send(0, 'slow', 2000);
    expect(counts).toEqual([1, 1, 1, 2]);
  });
});

describe('startFrom', () => {
  it.each<[ConsumerOptions['startFrom'], string[]]>([
    ['latest', []],
    [new Date(2000), ['0@1', '0@2']],
    [new Date(9000), []],
  ])('begins a new job at %j, and then goes by its checkpoint', async (startFrom, expected) => {
    const job = await freshJob(1);
    await job.send([1000, 3000, 1500].map((timestamp) => ({ key: 'k', timestamp })));
    const first = job.start({ startFrom });
    await first.until(() => expect([first.seen('checkpointed'), first.handled]).toEqual([[0], expected]));
    await first.stop();
    await job.send([{ key: 'k', timestamp: 1 }]);
    const second = job.start({ startFrom });
    await second.until(() => expect(second.handled).toEqual(['0@3']));
  });
});
