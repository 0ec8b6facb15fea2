import { setTimeout as sleep } from 'node:timers/promises';
import type { Backend } from 'keygroups';
import type { ConsumerOptions } from 'keygroups/kafka';
import { describe, expect, it } from 'vitest';
import { javaPartition } from '../../../src/kafka/partitioners.js';
import { coded } from '../../support/coded.js';
import { count, freshJob, gate, listenTo, patchedClient } from '../../support/kafka-consumer.js';

const countOf = (key: string) => (backend: Backend) => backend.value<number>('counts').get(key);
const keyIn = (partition: number, partitionCount: number) =>
  'abcdefghij'.split('').find((key) => javaPartition(Buffer.from(key), partitionCount) === partition)!;

describe('a cooperative rebalance', () => {
  it('leaves the partitions that stay open and processing, and moves the others without a replay', async () => {
    const job = await freshJob(2);
    const rejoin = gate();
    let joins = 0;
    const client = patchedClient((real) => ({
      async join(request) {
        if (++joins === 2) await rejoin.passed;
        return real.join(request);
      },
    }));
    const first = job.start({ client });
    await first.until(() => expect(first.open()).toEqual([0, 1]));
    const second = job.start();
    await first.until(() => expect(joins).toBe(2));
    for (const partition of [0, 1]) await job.sendKeys(partition, 'a');
    await first.until(() => expect(first.handled).toHaveLength(2));
    rejoin.open();

    await second.until(() => expect([first.open().length, second.open().length]).toEqual([1, 1]));
    const [[kept], [moved]] = [first.open(), second.open()];
    await job.sendKeys(moved!, 'a');
    await second.until(() => expect(second.handled).toEqual([`${moved}@1`]));
    await second.stop();
    await first.until(() => expect(first.open()).toEqual([0, 1]));
    expect(first.seen('released')).toEqual([moved]);
    expect(first.seen('restored').filter((partition) => partition === kept)).toHaveLength(1);
  });
});

describe('query', () => {
  it('waits for the start, reads live state, names the owner of other keys, and is CLOSED at the end', async () => {
    const job = await freshJob(2);
    const keys = [keyIn(0, 2), keyIn(1, 2)];
    const first = job.start({ advertise: 'http://first' });
    expect(await first.query(keys[0]!, countOf(keys[0]!))).toBeUndefined();
    await job.send(keys.map((key) => ({ key })));
    await first.until(() => expect(first.handled).toHaveLength(2));
    for (const key of keys) expect(await first.query(Buffer.from(key), countOf(key))).toBe(1);

    const second = job.start({ advertise: 'http://second' });
    await second.until(() => expect(second.open()).toHaveLength(1));
    const moved = keys[second.open()[0]!]!;
    await expect(first.query(moved, countOf(moved))).rejects.toMatchObject({
      code: 'NOT_OWNER',
      advertise: 'http://second',
    });
    expect(await second.query(moved, countOf(moved))).toBe(1);
    await second.stop();
    await expect(second.query(moved, countOf(moved))).rejects.toThrow(coded('CLOSED'));
  });

  it('never sees the middle of a handler, and its own failures do not stop the consumer', async () => {
    const job = await freshJob(2);
    const slow = gate();
    await job.sendKeys(1, 'a');
    const member = job.start({
      partitioner: () => 1,
      async handler(message, backend) {
        count(message, backend);
        await slow.passed;
        count(message, backend);
      },
    });
    await member.until(() => expect(member.handled).toHaveLength(1));
    const answer = member.query('a', countOf('a'));
    const failing = expect(member.query('a', () => JSON.parse('{'))).rejects.toThrow(SyntaxError);
    await sleep(10);
    slow.open();
    expect(await answer).toBe(2);
    await failing;
    await expect(member.query('a', async () => 1)).rejects.toThrow(coded('INVALID', /synchronous/));
    await expect(member.query(1 as never, () => 1)).rejects.toThrow(coded('INVALID', /key/));
    await member.stop();
  });
});

describe('stopping', () => {
  it.each<[string, (signal: AbortSignal) => Promise<unknown>, number]>([
    ['never returns', () => new Promise(() => {}), 20],
    ['heeds the signal', (signal) => sleep(3_600_000, undefined, { signal }), 3_600_000],
  ])(
    'leaves out the partition of a handler that %s, and checkpoints the others',
    async (_, wait, stopTimeoutMs) => {
      const job = await freshJob(2);
      for (const partition of [0, 1]) await job.sendKeys(partition, 'a');
      const handler: ConsumerOptions['handler'] = (message, backend, { partition, signal }) => {
        count(message, backend);
        return partition === 0 ? wait(signal) : undefined;
      };
      const member = job.start({ handler, stopTimeoutMs });
      await member.until(() => expect(member.handled).toHaveLength(2));
      await member.stop();
      expect([await job.stored(0), await job.stored(1)]).toEqual([
        { offset: 0, counts: {} },
        { offset: 1, counts: { a: 1 } },
      ]);
    },
  );

  it('hands over a partition whose handler never returns', async () => {
    const job = await freshJob(2);
    const errors = listenTo('keygroups:background-error');
    for (const partition of [0, 1]) await job.sendKeys(partition, 'a');
    const stuck = job.start({ handler: () => new Promise(() => {}), stopTimeoutMs: 20 });
    await stuck.until(() => expect(stuck.handled).toHaveLength(2));
    const other = job.start();
    await stuck.until(() => expect(other.handled).toHaveLength(1));
    expect(errors).toContainEqual(expect.objectContaining({ error: coded('UNAVAILABLE', /stopTimeoutMs/) }));
  });

  it('checkpoints and stops although the offset commit hangs', async () => {
    const job = await freshJob(1);
    const client = patchedClient((real) => ({
      join: async (request) => ({ ...(await real.join(request)), commit: () => new Promise(() => {}) }),
    }));
    const member = job.start({ client, checkpointIntervalMs: 10 });
    for (const offset of [1, 2]) {
      await job.sendKeys(0, 'a');
      await member.until(async () => expect((await job.stored(0)).offset).toBe(offset));
    }
    await member.stop();
  });
});
