import { existsSync, readdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { openJob } from 'keygroups';
import { describe, expect, it } from 'vitest';
import {
  count,
  freshJob,
  gate,
  listenTo,
  type TestJob,
  type TestMember,
} from '../../support/kafka-consumer.js';
import { clusterClient } from '../../support/test-cluster.js';

/** Partitions are dealt out in the order of client ids. */
const named = (clientId: string) => clusterClient({ clientId });
const isStateFile = (name: string) => !/^(heads|epochs|checkpoints)\//.test(name);
const localPartitions = (job: TestJob, { dir }: TestMember) =>
  readdirSync(join(dir, 'keygroups-kafka', job.topic)).filter((name) => name !== 'lock');

/** Two partitions, each with a checkpoint after one message. */
async function jobWithState(): Promise<TestJob> {
  const job = await freshJob(2);
  for (const partition of [0, 1]) await job.sendKeys(partition, 'a');
  const member = job.start();
  await member.until(() => expect(member.handled).toHaveLength(2));
  await member.stop();
  return job;
}

describe('moving partitions', () => {
  it('hands a partition over without a replay, and keeps one that stays open', async () => {
    const job = await freshJob(2);
    const first = job.start({ client: named('a') });
    for (const partition of [0, 1]) await job.sendKeys(partition, 'aa');
    await first.until(() => expect(first.handled).toHaveLength(4));

    const second = job.start({ client: named('b') });
    await second.until(() => expect([first.open(), second.open()]).toEqual([[0], [1]]));
    for (const partition of [0, 1]) await job.sendKeys(partition, 'a');
    await second.until(() => expect([first.handled.slice(4), second.handled]).toEqual([['0@2'], ['1@2']]));
    expect(first.backends.get(0)).toHaveLength(1);

    await second.stop();
    await job.sendKeys(1, 'a');
    await first.until(() => expect(first.handled.slice(5)).toEqual(['1@3']));
    await first.stop();
    expect(await job.stored(1)).toEqual({ offset: 4, counts: { a: 4 } });
  });

  it('keeps a member that has no partition in the group', async () => {
    const job = await freshJob(1);
    const first = job.start({ client: named('a') });
    await first.until(() => expect(first.open()).toEqual([0]));
    const spare = job.start({ client: named('b') });
    await spare.until(async () => expect(await job.memberCount()).toBe(2));
    expect(spare.seen('assigned')).toEqual([]);
    await first.stop();
    await spare.until(() => expect(spare.open()).toEqual([0]));
  });

  it('processes other partitions while one restores, and cancels that restore on revocation', async () => {
    const job = await jobWithState();
    let stuck = false;
    const store = job.intercepted(({ partition, method, name }) => {
      if (partition !== 1 || method !== 'get' || !isStateFile(name)) return;
      stuck = true;
      return new Promise(() => {});
    });
    const first = job.start({ client: named('a'), store });
    await first.until(() => expect(stuck).toBe(true));
    for (const partition of [0, 1]) await job.sendKeys(partition, 'a');
    await first.until(() => expect(first.handled).toEqual(['0@1']));

    const second = job.start({ client: named('b') });
    await first.until(() => expect(second.handled).toEqual(['1@1']));
    expect(first.seen('restored')).not.toContain(1);
    await Promise.all([first.stop(), second.stop()]);

    await job.sendKeys(1, 'a');
    const again = job.start({ dir: first.dir });
    await again.until(() => expect(again.handled).toEqual(['1@2']));
    await again.stop();
    expect(await job.stored(1)).toEqual({ offset: 3, counts: { a: 3 } });
  });
});

describe('fencing', () => {
  it('reopens when it is fenced while still assigned, and counts the replay once', async () => {
    const job = await freshJob(1);
    const member = job.start({ checkpointIntervalMs: 20 });
    await job.sendKeys(0, 'a');
    await member.until(async () => expect(await job.committedOffsets()).toEqual([1]));
    await (await openJob({ store: join(job.store, `${job.topic}-0`) })).close();
    await job.sendKeys(0, 'a');
    await member.until(async () => expect(await job.committedOffsets()).toEqual([2]));
    expect(member.seen('fenced')).toEqual([0]);
    expect(member.handled).toEqual(['0@0', '0@1', '0@1']);
    expect(await job.stored(0)).toEqual({ offset: 2, counts: { a: 2 } });
  });

  it('never lets an owner that the group has dropped fence the new one', async () => {
    const job = await freshJob(1);
    const [asleep, rejoin] = [gate(), gate()];
    const timing = { rebalanceTimeoutMs: 500 };
    const deaf = clusterClient({ ...timing, heartbeatIntervalMs: 59_000 });
    let joins = 0;
    const zombie = job.start({
      checkpointIntervalMs: 20,
      handler: (message, backend) => asleep.passed.then(() => count(message, backend)),
      client: {
        async connect() {
          const connection = await deaf.connect();
          const join: typeof connection.join = async (request) => {
            if (++joins > 1) await rejoin.passed;
            return connection.join(request);
          };
          return { ...connection, join };
        },
      },
    });
    await zombie.until(() => expect(zombie.seen('checkpointed')).toEqual([0]));
    await job.sendKeys(0, 'a');
    await zombie.until(() => expect(zombie.handled).toEqual(['0@0']));
    const owner = job.start({ client: clusterClient(timing), checkpointIntervalMs: 20 });
    await owner.until(async () => expect(await job.committedOffsets()).toEqual([1]));

    asleep.open();
    await zombie.until(() => expect(joins === 2 || zombie.seen('restored').length > 1).toBe(true));
    expect([zombie.seen('fenced'), zombie.seen('restored')]).toEqual([[0], [0]]);
    await job.sendKeys(0, 'a');
    await owner.until(async () => expect(await job.committedOffsets()).toEqual([2]));
    expect(owner.seen('fenced')).toEqual([]);
    expect(await job.stored(0)).toEqual({ offset: 2, counts: { a: 2 } });
  });

  it('stays exact when a former owner was paused between asking the broker and fencing', async () => {
    const job = await freshJob(1);
    const asleep = gate();
    let paused = false;
    const store = job.intercepted(({ method, name }) => {
      if (method !== 'create' || !name.startsWith('epochs/')) return;
      paused = true;
      return asleep.passed;
    });
    const timing = { rebalanceTimeoutMs: 500 };
    const client = clusterClient({ ...timing, heartbeatIntervalMs: 59_000 });
    const zombie = job.start({ client, store, checkpointIntervalMs: 20 });
    await zombie.until(() => expect(paused).toBe(true));
    const owner = job.start({ client: clusterClient(timing), checkpointIntervalMs: 20 });
    await job.sendKeys(0, 'a');
    await owner.until(async () => expect(await job.committedOffsets()).toEqual([1]));

    asleep.open();
    await zombie.until(() => expect(zombie.seen('restored')).toEqual([0]));
    await job.sendKeys(0, 'aa');
    await owner.until(async () => expect(await job.committedOffsets()).toEqual([3]));
    await zombie.stop();
    expect(owner.seen('fenced')).toContain(0);
    expect(await job.stored(0)).toEqual({ offset: 3, counts: { a: 3 } });
  });
});

describe('local files', () => {
  it('keeps a standby warm, so that taking it over downloads nothing', async () => {
    const job = await freshJob(3);
    const events = listenTo('keygroups:partition');
    const owner = job.start({ client: named('a'), checkpointIntervalMs: 20 });
    await owner.until(() => expect(owner.open()).toEqual([0, 1, 2]));
    const other = job.start({
      client: named('b'),
      checkpointIntervalMs: 20,
      standby: [1, 2],
      keepLocalMs: 0,
    });
    await other.until(() => expect([owner.open(), other.open()]).toEqual([[0, 2], [1]]));
    const whileJoining = other.seen('warmed').length; // It may warm a partition that is on its way to it.
    for (const offset of [1n, 2n]) {
      for (const partition of [0, 2]) await job.sendKeys(partition, 'a');
      const warmed = expect.objectContaining({ event: 'warmed', partition: 2, offset });
      await other.until(() => expect(events).toContainEqual(warmed));
    }
    expect(new Set(other.seen('warmed').slice(whileJoining))).toEqual(new Set([2]));

    await owner.stop();
    for (const partition of [0, 2]) await job.sendKeys(partition, 'a');
    await other.until(() => expect(other.handled.toSorted()).toEqual(['0@2', '2@2']));
    expect(other.backends.get(2)![0]!.restored.bytesDownloaded).toBe(0);
  });

  it("warms every partition of the others under standby: 'all'", async () => {
    const job = await freshJob(4);
    const owner = job.start({ client: named('a') });
    await owner.until(() => expect(owner.seen('checkpointed')).toHaveLength(4));
    const other = job.start({ client: named('b'), standby: 'all' });
    // It may also warm those that are on their way to it.
    await other.until(() => expect(other.seen('warmed')).toEqual(expect.arrayContaining([0, 2])));
  });

  it('deletes the files of partitions that moved away, in this run or an earlier one, and no others', async () => {
    const job = await freshJob(4);
    const first = job.start({ client: named('a') });
    await first.until(() => expect(first.open()).toHaveLength(4));
    writeFileSync(join(first.dir, 'mine'), '');
    const second = job.start({ client: named('b'), keepLocalMs: 0 });
    await second.until(() =>
      expect([first.open(), second.open()]).toEqual([
        [0, 2],
        [1, 3],
      ]),
    );
    await first.stop();
    expect(localPartitions(job, first)).toEqual(['0', '1', '2', '3']);
    await second.until(() => expect(second.open()).toHaveLength(4));

    const again = job.start({ client: named('a'), dir: first.dir, keepLocalMs: 0 });
    await again.until(() => expect(localPartitions(job, again)).toEqual(['0', '2']));
    await again.until(() => expect(localPartitions(job, second)).toEqual(['1', '3']));
    expect(existsSync(join(first.dir, 'mine'))).toBe(true);
  });

  it('is BUSY for a second consumer in one directory', async () => {
    const job = await freshJob(1);
    const first = job.start();
    await first.until(() => expect(first.open()).toEqual([0]));
    await expect(job.start({ dir: first.dir }).done).rejects.toMatchObject({ code: 'BUSY' });
  });
});
