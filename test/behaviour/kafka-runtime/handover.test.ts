import { setTimeout as sleep } from 'node:timers/promises';
import { KeyGroupsError } from 'keygroups';
import type { ConsumerOptions } from 'keygroups/kafka';
import { describe, expect, it } from 'vitest';
import { coded } from '../../support/coded.js';
import {
  count,
  freshJob,
  gate,
  listenTo,
  type TestJob,
  type TestMember,
} from '../../support/kafka-consumer.js';
import { clusterClient } from '../../support/test-cluster.js';

/** Partitions are dealt out in the order of client ids. A key is its partition's number. */
const named = (clientId: string): Partial<ConsumerOptions> => ({
  client: clusterClient({ clientId }),
  advertise: clientId,
  partitioner: (key) => Number(String(key)),
});
const phases = (member: TestMember) =>
  member.status().partitions.map((one) => `${one.partition} ${one.phase}`);
const send = (job: TestJob, ...partitions: number[]) =>
  job.send(partitions.map((partition) => ({ partition, key: String(partition) })));
const countOn = (member: TestMember, key: string) =>
  member.query(key, (backend) => backend.value<number>('counts').get(key));

/** The job's stores, with `before` awaited ahead of each download of state. */
const downloads = (job: TestJob, before: (partition: number) => unknown) =>
  job.intercepted(({ partition, method, name }) =>
    method === 'get' && !/^(heads|epochs|checkpoints|kafka)\//.test(name) ? before(partition) : undefined,
  );

/** Member `a` has all partitions, each with one message in a checkpoint. */
async function runningJob(partitionCount: number, options: Partial<ConsumerOptions> = {}) {
  const job = await freshJob(partitionCount);
  await send(job, ...Array(partitionCount).keys());
  const a = job.start({ ...named('a'), checkpointIntervalMs: 50, ...options });
  await a.until(async () => expect(await job.committedOffsets()).toEqual(Array(partitionCount).fill(1)));
  return { job, a };
}

/** Member `b` has joined, and its downloads wait for `download.open`. */
async function midMove(options: Partial<ConsumerOptions> = {}) {
  const { job, a } = await runningJob(2);
  const download = gate();
  const b = job.start({ ...named('b'), store: downloads(job, () => download.passed), ...options });
  await b.until(() => expect([phases(a), phases(b)]).toEqual([['0 running', '1 leaving'], ['1 warming']]));
  return { job, a, b, download };
}

/** Member `b` has partition 1. Its downloads of partition 0 wait for `download.open`. */
async function pair(options: Partial<ConsumerOptions> = {}) {
  const { job, a } = await runningJob(2, options);
  const download = gate();
  const b = job.start({
    ...named('b'),
    store: downloads(job, (partition) => partition === 0 && download.passed),
  });
  await b.until(() => expect([phases(a), phases(b)]).toEqual([['0 running'], ['1 running']]));
  return { job, a, b, download };
}

describe('when a member joins', () => {
  it('a partition stays with its owner until it is warm, and then needs no download and no replay', async () => {
    const { job, a, b, download } = await midMove();
    await send(job, 1);
    await a.until(async () => expect(await job.committedOffsets()).toEqual([1, 2]));
    expect([a.status().ready, b.status().ready]).toEqual([true, true]);
    expect(await countOn(a, '1')).toBe(2);
    await expect(countOn(b, '1')).rejects.toMatchObject({ code: 'NOT_OWNER', advertise: 'a' });

    download.open();
    await b.until(() => expect([phases(a), phases(b)]).toEqual([['0 running'], ['1 running']]));
    await send(job, 1);
    await b.until(() => expect(b.handled).toEqual(['1@2']));
    expect(b.backends.get(1)![0]!.restored.bytesReused).toBeGreaterThan(0);
    expect(a.seen('released')).toEqual([1]);
  });

  it('every query is answered or sent to a member by name, at each moment of the move', async () => {
    const { job, a, b, download } = await midMove();
    const c = job.start(named('c'));
    const answers = new Set<unknown>();
    const asking = [a, b, c].map(async (member, at) => {
      while (!b.open().includes(1)) {
        const named = (error: KeyGroupsError) => `${'abc'[at]} names ${error.advertise}`;
        answers.add(await countOn(member, '1').catch(named));
        await sleep(1);
      }
    });
    await c.until(() => expect(answers).toContain('c names a'));
    download.open();
    await Promise.all(asking);
    expect([1, 'a names b', 'b names a', 'c names a', 'c names b']).toEqual(
      expect.arrayContaining([...answers]),
    );
  });

  it('the owner keeps the partition open if the newcomer goes away', async () => {
    const { a, b } = await midMove();
    await b.stop();
    await a.until(() => expect(phases(a)).toEqual(['0 running', '1 running']));
    expect(a.seen('released')).toEqual([]);
  });

  it('a warming that never ends is given up after warmTimeoutMs', async () => {
    const errors = listenTo('keygroups:background-error');
    const { job, a } = await runningJob(2);
    const store = downloads(job, () => a.open().includes(1) && new Promise(() => {}));
    const b = job.start({ ...named('b'), store, warmTimeoutMs: 200 });
    await b.until(() => expect(b.open()).toEqual([1]));
    expect(await countOn(b, '1')).toBe(1);
    expect(errors).toContainEqual(expect.objectContaining({ error: coded('UNAVAILABLE', /warmTimeoutMs/) }));
  });

  it('a warming is tried again through an outage, while the owner goes on', async () => {
    const { job, a } = await runningJob(2);
    const errors = listenTo('keygroups:background-error');
    let isDown = true;
    const store = downloads(job, () => isDown && Promise.reject(new KeyGroupsError('UNAVAILABLE', 'down')));
    const b = job.start({ ...named('b'), store });
    await b.until(() =>
      expect(errors.filter(({ task }) => task.startsWith('warm')).length).toBeGreaterThan(1),
    );
    expect(a.open()).toEqual([0, 1]);
    isDown = false;
    await b.until(() => expect(b.open()).toEqual([1]));
  });

  it('a newcomer that may not read the state stops and says so, and the owner has the partition again', async () => {
    const { job, a } = await runningJob(2);
    const store = downloads(job, () => Promise.reject(new KeyGroupsError('INVALID', 'access denied')));
    await expect(job.start({ ...named('b'), store }).done).rejects.toThrow(coded('INVALID', /access denied/));
    await a.until(async () => expect(await countOn(a, '1')).toBe(1));
  });

  it('a handler that hangs holds up only the move of its own partition', async () => {
    const hang = gate();
    const { job, a } = await runningJob(6, {
      stopTimeoutMs: 3_600_000,
      handler(message, backend) {
        count(message, backend);
        return message.partition === 1 && message.offset === 1n ? hang.passed : undefined;
      },
    });
    try {
      await send(job, 1);
      await a.until(() => expect(a.handled).toContain('1@1'));
      const b = job.start(named('b'));
      await b.until(() => expect(b.open()).toEqual([3, 5]));
      const c = job.start(named('c'));
      await c.until(() => expect(c.open()).not.toEqual([]));
      expect(a.open()).toContain(1);
    } finally {
      hang.open();
    }
    await a.until(() => expect(a.open()).toHaveLength(2));
    expect(await job.stored(1)).toEqual({ offset: 2, counts: { 1: 2 } });
  });
});

it('gives the partition of a member that fails to the one that has it as a standby', async () => {
  const { job, a } = await runningJob(1, {
    handler(message) {
      if (message.offset === 1n) throw new Error('broken');
    },
  });
  const standby = job.start({ ...named('c'), standby: [0] });
  await standby.until(() => expect(standby.seen('warmed')).toContain(0));
  const spare = job.start(named('b')); // It would be first in a round robin.
  await spare.until(() => expect(spare.status().ready).toBe(true));

  await send(job, 0);
  await expect(a.done).rejects.toThrow(coded('HANDLER'));
  await standby.until(() => expect(standby.handled).toEqual(['0@1']));
});

describe('when a member stops', () => {
  it('it goes on handling messages until the others are warm', async () => {
    const { job, a, b, download } = await pair({ stopTimeoutMs: 3_600_000 });
    const stopped = a.stop();
    await b.until(() => expect([phases(a), phases(b)]).toEqual([['0 leaving'], ['0 warming', '1 running']]));
    expect(a.status().ready).toBe(false);
    await send(job, 0);
    await a.until(() => expect(a.handled).toContain('0@1'));
    download.open();
    await stopped;
    await send(job, 0);
    await b.until(() => expect(b.handled).toEqual(['0@2']));
  });

  it('it waits for them no longer than stopTimeoutMs', async () => {
    const { job, a, b, download } = await pair({ stopTimeoutMs: 600 });
    await send(job, 0);
    await a.until(() => expect(a.handled).toContain('0@1'));
    await a.stop();
    expect(await job.stored(0)).toEqual({ offset: 2, counts: { 0: 2 } });
    download.open();
    await b.until(async () => expect(await countOn(b, '0')).toBe(2));
  });

  it('it does not wait for others that stop too', async () => {
    const { a, b } = await pair({ stopTimeoutMs: 3_600_000 });
    const stopped = a.stop();
    await b.until(() => expect(phases(b)).toContain('0 warming'));
    await Promise.all([stopped, b.stop()]);
    expect([a.open(), b.open()]).toEqual([[], []]);
  });

  it('a rolling restart handles no message twice, and gives each member its files back', async () => {
    const { job, a } = await runningJob(6);
    const members = [a, job.start(named('b')), job.start(named('c'))];
    const all = [...members];
    const even = () =>
      expect(
        members.map(
          (one) =>
            phases(one)
              .join()
              .match(/running/g)?.length,
        ),
      ).toEqual([2, 2, 2]);
    await a.until(even);
    for (const [at, member] of [...members].entries()) {
      await send(job, 0, 1, 2, 3, 4, 5);
      await member.stop();
      all.push((members[at] = job.start({ ...named('zyx'[at]!), dir: member.dir })));
      await members[at].until(even);
      expect(member.seen('released')).toEqual(expect.arrayContaining(members[at].open()));
    }
    await members[0]!.until(() => expect(new Set(all.flatMap(({ handled }) => handled)).size).toBe(24));
    expect(all.flatMap(({ handled }) => handled)).toHaveLength(24);
  });
});
