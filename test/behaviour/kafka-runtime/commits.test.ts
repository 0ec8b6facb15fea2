// A job with a changelog, through each failure that its commits must survive.
import { randomBytes } from 'node:crypto';
import { readdirSync, rmSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { directoryStore, KeyGroupsError, type ObjectStore, openBackend, readCheckpoint } from 'keygroups';
import {
  type ConsumerOptions,
  kafkaChangelog,
  type KafkaClient,
  type KafkaOutput,
  repartition,
} from 'keygroups/kafka';
import { expect, it } from 'vitest';
import { coded } from '../../support/coded.js';
import { count, freshJob, gate, patchedClient, type TestMember } from '../../support/kafka-consumer.js';
import { tempDir } from '../../support/temp-dir.js';
import { clusterClient, clusterTopic, eventually, readTopic } from '../../support/test-cluster.js';

/** It counts keys, and emits `<key><count>`. A member that is told to `crash` fails on the key '!'. */
async function loggedJob() {
  const [job, output, log] = await Promise.all([freshJob(1), clusterTopic(1), clusterTopic(1)]);
  const changelog = { topic: log.topic, commitIntervalMs: 10 };
  const start = (options: Partial<ConsumerOptions> = {}, crash = false): TestMember =>
    job.start({
      changelog,
      handler(message, backend, { emit }) {
        const key = String(message.key);
        if (key === '!' && crash) throw new Error('crash');
        if (key === '!') return;
        count(message, backend);
        emit({ topic: output.topic, value: `${key}${backend.value<number>('counts').get(key)}` });
      },
      ...options,
    });
  const sent = async () => (await readTopic(output.topic)).map(({ value }) => String(value)).join(' ');
  /** Sends the keys, and waits until this is all the output. */
  const step = async (member: TestMember, keys: string, expected: string) => {
    if (keys) await job.sendKeys(0, keys);
    await member.until(async () => expect(await sent()).toBe(expected));
  };
  /** Leaves a snapshot of nothing, and commits of 'ab' and 'a' after it. */
  const crash = async (options: Partial<ConsumerOptions> = {}) => {
    const member = start(options, true);
    await step(member, 'ab', 'a1 b1');
    await step(member, 'a', 'a1 b1 a2');
    await job.sendKeys(0, '!');
    await expect(member.done).rejects.toThrow(coded('HANDLER'));
    expect(await job.stored(0)).toEqual({ offset: 0, counts: {} });
  };
  /** Stops the member, after which the store alone must agree with the output. */
  const finish = async (member: TestMember, expected: string, counts: Record<string, number>) => {
    await member.stop();
    expect({ sent: await sent(), counts: (await job.stored(0)).counts }).toEqual({ sent: expected, counts });
  };
  const isOutput = (records: readonly KafkaOutput[]) => records.some(({ topic }) => topic === output.topic);
  /** A client whose transactions with output go through `wrap`. */
  const sendingWith = (wrap: (send: () => Promise<void>) => Promise<void>): KafkaClient =>
    patchedClient((real) => ({
      async producer(request) {
        const producer = await real.producer(request);
        const send: typeof producer.send = (...args) =>
          isOutput(args[0]) ? wrap(() => producer.send(...args)) : producer.send(...args);
        return { progress: producer.progress, send };
      },
    }));
  const location = `${job.store}/${job.topic}-0`;
  return { ...job, location, log, changelog, start, sent, step, crash, finish, sendingWith };
}

const outage = () => new KeyGroupsError('UNAVAILABLE', 'The socket broke');

it('makes no request to the store between two snapshots', async () => {
  const job = await loggedJob();
  const requests: string[] = [];
  const store = (name: string) => {
    const entries = Object.entries(directoryStore(`${job.store}/${name}`)).map(([method, value]) => [
      method,
      typeof value === 'function' ? (...args: unknown[]) => (requests.push(method), value(...args)) : value,
    ]);
    return Object.fromEntries(entries) as ObjectStore;
  };
  const member = job.start({ store });
  await job.step(member, 'a', 'a1');
  await sleep(300); // For the collection that follows the first snapshot.
  expect(requests.splice(0)).toContain('create');
  for (let last = 2; last <= 6; last++)
    await job.step(member, 'a', Array.from({ length: last }, (_, at) => `a${at + 1}`).join(' '));
  expect(requests).toEqual([]);
});

it('goes on from the last commit after a crash, and stops on a snapshot that needs no changelog', async () => {
  const job = await loggedJob();
  await job.crash();
  const member = job.start();
  await job.step(member, 'b', 'a1 b1 a2 b2');
  await job.finish(member, 'a1 b1 a2 b2', { a: 2, b: 2 });
  expect(member.handled).toEqual(['0@3', '0@4']);

  await job.log.recreate();
  const next = job.start();
  await job.step(next, 'a', 'a1 b1 a2 b2 a3');
});

it('replays deletes, lists, timers, dropped states and values that are larger than a record', async () => {
  const job = await loggedJob();
  const large = randomBytes(3_000_000);
  const handler: ConsumerOptions['handler'] = ({ key }, backend) => {
    const [values, list] = [backend.value('values'), backend.list('list')];
    list.push('key', String(key));
    if (String(key) === 'a') {
      for (const name of ['gone', 'kept']) values.set(name, 1);
      backend.value('dropped').set('key', 1);
    } else if (String(key) === 'b') {
      values.delete('gone');
      values.set('large', large);
      backend.drop('dropped');
      backend.timers('timers').set('key', 7);
    }
  };
  const before = job.start({ handler });
  await job.sendKeys(0, 'a');
  await before.until(() => expect(before.handled).toHaveLength(1));
  await before.stop();
  const crashing = job.start({
    handler: (message, ...rest) =>
      String(message.key) === '!' ? expect.unreachable() : handler(message, ...rest),
  });
  await job.sendKeys(0, 'b');
  await crashing.until(async () => expect(await job.committedOffsets()).toEqual([2]));
  await job.sendKeys(0, '!');
  await expect(crashing.done).rejects.toThrow(coded('HANDLER'));

  const member = job.start({ handler, lazy: true });
  await member.until(() => expect(member.handled).toEqual(['0@2']));
  const found = await member.query('key', (backend) => ({
    states: backend.states().map(({ name }) => name),
    values: ['gone', 'kept'].map((key) => backend.value('values').get(key)),
    isWhole: large.equals(backend.value<Buffer>('values').get('large')!),
    list: [...backend.list('list').values('key')],
    timer: backend.timers('timers').peek(),
  }));
  expect(found).toMatchObject({
    states: ['list', 'timers', 'values'],
    values: [undefined, 1],
    isWhole: true,
    list: ['a', 'b', '!'],
    timer: { key: 'key' },
  });
});

it.each(['committed', 'not committed', 'still on its way'])(
  'sends output once, and handles no message again, if a transaction that failed was %s',
  async (outcome) => {
    const job = await loggedJob();
    let failures = 0;
    let late: (() => Promise<void>) | undefined;
    const client = job.sendingWith(async (send) => {
      await late?.().catch(() => {});
      late = undefined;
      if (failures++ % 2 === 1 && outcome !== 'committed') return send();
      if (outcome === 'committed') await send();
      if (outcome === 'still on its way') late = send;
      throw outage();
    });
    const member = job.start({ client });
    await job.step(member, 'a', 'a1');
    await job.step(member, 'a', 'a1 a2');
    await job.finish(member, 'a1 a2', { a: 2 });
    expect(member.handled).toEqual(['0@0', '0@1']);
  },
);

it.each(['before', 'after'])(
  'stays exact if an owner is paused %s a transaction, and wakes',
  async (when) => {
    const job = await loggedJob();
    const [paused, woken] = [gate(), gate()];
    let pauses = false;
    const client = job.sendingWith(async (send) => {
      if (!pauses) return send();
      pauses = false;
      if (when === 'after') await send();
      paused.open();
      await woken.passed;
      if (when === 'before') await send();
    });
    // In a group of its own it keeps the partition, as one does that has not heard of its loss.
    const old = job.start({ client, onGroupChange: 'continue', group: `${job.group}-old` });
    await job.step(old, 'a', 'a1');
    pauses = true;
    await job.sendKeys(0, 'a');
    await paused.passed;
    const owner = job.start({ onGroupChange: 'continue' });
    await job.step(owner, 'a', 'a1 a2 a3');
    const stopped = old.stop();
    woken.open();
    await stopped;
    expect(old.seen('fenced')).toEqual([0]);
    await job.step(owner, 'a', 'a1 a2 a3 a4');
    await job.finish(owner, 'a1 a2 a3 a4', { a: 4 });
  },
);

it('commits no snapshot whose transaction was not committed', async () => {
  const job = await loggedJob();
  const client = job.sendingWith(async () => {
    await sleep(300); // The snapshot's upload ends first.
    throw new KeyGroupsError('INVALID', 'Refused');
  });
  const member = job.start({ client, checkpointIntervalMs: 1 });
  await member.until(() => expect(member.seen('checkpointed')).toContain(0));
  await sleep(100); // So that no earlier snapshot is in progress.
  await job.sendKeys(0, 'ab');
  await expect(member.done).rejects.toThrow(coded('INVALID', /Refused/));
  expect(await job.stored(0)).toEqual({ offset: 0, counts: {} });
  const next = job.start();
  await job.step(next, '', 'a1 b1');
});

it('sends nothing until the store says that commits follow, and goes on when later snapshots fail', async () => {
  const job = await loggedJob();
  let [isDown, refused] = [true, 0];
  const store = job.intercepted(async ({ name }) => {
    if (!isDown || !name.startsWith('checkpoints/')) return;
    if (refused++ === 0) await sleep(300); // Long enough for a transaction that did not wait.
    throw outage();
  });
  await job.sendKeys(0, 'a');
  const member = job.start({ store, checkpointIntervalMs: 20 }, true);
  await member.until(() => expect(refused).toBeGreaterThan(1));
  expect(await job.sent()).toBe('');
  isDown = false;
  await job.step(member, '', 'a1');
  [isDown, refused] = [true, 0];
  await job.step(member, 'a', 'a1 a2');
  await member.until(() => expect(refused).toBeGreaterThan(5));
  await job.step(member, 'a', 'a1 a2 a3');
  await job.sendKeys(0, '!');
  await expect(member.done).rejects.toThrow(coded('HANDLER'));
  await job.step(job.start(), 'a', 'a1 a2 a3 a4');
});

it.each(['emptied', 'cut short', 'created again'])(
  "stops if the changelog was %s, and goes on from the snapshot with onInexact: 'snapshot'",
  async (how) => {
    const job = await loggedJob();
    await job.crash();
    const last = (await readTopic(job.log.topic)).at(-1)!.offset;
    if (how === 'created again') await job.log.recreate();
    else await job.log.deleteBefore(0, Number(last) + (how === 'emptied' ? 2 : 0));
    for (const changelog of [job.changelog, false])
      await expect(job.start({ changelog }).done).rejects.toThrow(coded('INEXACT', /onInexact: 'snapshot'/));
    const member = job.start({ changelog: { ...job.changelog, onInexact: 'snapshot' } });
    await job.step(member, '', 'a1 b1 a2 a1 b1 a2');
    await job.finish(member, 'a1 b1 a2 a1 b1 a2', { a: 2, b: 1 });
  },
);

it("goes on from the commits that are left with onInexact: 'best-effort'", async () => {
  const job = await loggedJob();
  await job.crash();
  await job.log.deleteBefore(0, Number((await readTopic(job.log.topic)).at(-1)!.offset));
  const member = job.start({ changelog: { ...job.changelog, onInexact: 'best-effort' } });
  await job.step(member, 'a', 'a1 b1 a2 a3');
  await job.finish(member, 'a1 b1 a2 a3', { a: 3 });
});

it('takes a snapshot of a partition that has gone quiet, after which retention may empty the changelog', async () => {
  const job = await loggedJob();
  const member = job.start({ checkpointIntervalMs: 200 }, true);
  await job.step(member, 'ab', 'a1 b1');
  await member.until(async () => expect((await job.stored(0)).offset).toBe(2));
  const { id } = (await readCheckpoint(job.location))!;
  await sleep(500);
  expect((await readCheckpoint(job.location))!.id).toBe(id);
  await job.sendKeys(0, '!');
  await expect(member.done).rejects.toThrow(coded('HANDLER'));
  await job.log.deleteBefore(0, Number((await readTopic(job.log.topic)).at(-1)!.offset) + 2);
  await job.step(job.start(), 'a', 'a1 b1 a2');
});

it('replays over the snapshot before one that is damaged', async () => {
  const job = await loggedJob();
  const member = job.start({ checkpointIntervalMs: 200 }, true);
  await job.step(member, 'ab', 'a1 b1');
  await member.until(async () => expect((await job.stored(0)).offset).toBe(2));
  await job.sendKeys(0, '!');
  await expect(member.done).rejects.toThrow(coded('HANDLER'));
  const { id } = (await readCheckpoint(job.location))!;
  const uploaded = readdirSync(`${job.location}/data`).filter((name) => name.includes(`${id}-`));
  expect(uploaded).not.toEqual([]);
  for (const name of uploaded) rmSync(`${job.location}/data/${name}`);
  const next = job.start();
  await job.step(next, 'a', 'a1 b1 a2');
  await job.finish(next, 'a1 b1 a2', { a: 2, b: 1 });
});

it.each(['switched off', 'moved to another topic'])(
  'stays exact if the changelog is %s after a crash',
  async (how) => {
    const job = await loggedJob();
    await job.crash();
    const changelog = how !== 'switched off' && { topic: (await clusterTopic(1)).topic };
    const member = job.start({ changelog, checkpointIntervalMs: 20 });
    await job.step(member, 'a', 'a1 b1 a2 a3');
    await job.finish(member, 'a1 b1 a2 a3', { a: 3, b: 1 });
  },
);

it('first sends the output that waits from before the changelog was switched on', async () => {
  const job = await loggedJob();
  const client = job.sendingWith(() => new Promise(() => {}));
  const before = job.start({ client, changelog: false, checkpointIntervalMs: 10, stopTimeoutMs: 100 });
  await job.sendKeys(0, 'ab');
  await before.until(async () => expect(await job.committedOffsets()).toEqual([2]));
  await before.stop();
  await job.sendKeys(0, 'a');
  expect(await job.sent()).toBe('');
  const member = job.start();
  await job.step(member, '', 'a1 b1 a2');
  await job.finish(member, 'a1 b1 a2', { a: 2, b: 1 });
});

it('holds the handler back while Kafka takes no output, and says at a stop that the last commit failed', async () => {
  const job = await loggedJob();
  const output = await clusterTopic(1);
  const stuck = patchedClient((real) => ({
    producer: async (request) => ({ ...(await real.producer(request)), send: () => new Promise(() => {}) }),
  }));
  await job.sendKeys(0, 'a'.repeat(2000));
  const value = Buffer.alloc(500_000);
  const member = job.start({
    client: stuck,
    stopTimeoutMs: 10,
    handler: (_, __, { emit }) => emit({ topic: output.topic, value }),
  });
  await member.until(() => expect(member.status().partitions[0]?.waitingOutput).toBeGreaterThan(15));
  await expect(member.stop()).rejects.toThrow(coded('UNAVAILABLE', /commit/));
  expect(member.handled.length).toBeLessThan(200);
});

it('creates its topic, and gives the command if it may not', async () => {
  const job = await loggedJob();
  const topic = `${job.group}-changelog`;
  const client = patchedClient(() => ({
    createTopic: () => Promise.reject(new KeyGroupsError('INVALID', 'Not allowed')),
  }));
  await expect(job.start({ client, changelog: true }).done).rejects.toThrow(
    coded('INVALID', new RegExp(`Not allowed.*--create --topic ${topic} --partitions 1 --config cleanup`)),
  );
  const member = job.start({ changelog: true });
  await job.step(member, 'a', 'a1');
  await member.stop();
  const connection = await clusterClient().connect();
  expect(await connection.describe({ topic }).finally(() => connection.close())).toMatchObject({
    partitionCount: 1,
    config: { 'cleanup.policy': 'compact' },
  });

  await job.grow(2);
  await expect(job.start({ changelog: true }).done).rejects.toThrow(
    coded('INVALID', /--alter .* --partitions 2/),
  );
});

it('lets a backend read the last commit, or the snapshot alone', async () => {
  const job = await loggedJob();
  await job.crash();
  const fromChangelog = kafkaChangelog({ client: clusterClient(), topic: job.log.topic, partition: 0 });
  const place = { store: job.location, fromChangelog };
  await using latest = await openBackend({ ...place, dir: tempDir() });
  expect(Object.fromEntries(latest.value<number, string>('counts').entries())).toEqual({ a: 2, b: 1 });
  await using snapshot = await openBackend({
    ...place,
    dir: tempDir(),
    from: await readCheckpoint(job.location),
  });
  expect(snapshot.states()).toEqual([]);
});

it('repartitions from the last commit, and says which that was', async () => {
  const job = await loggedJob();
  await job.crash();
  await eventually(async () => expect(await job.memberCount()).toBe(0));
  await job.grow(2);
  const { group, topic, store } = job;
  const to = tempDir();
  const partitioner = (key: Uint8Array, partitions: number) => (key[0] === 0x62 ? 1 : 0) % partitions;
  const moved = await repartition({
    client: clusterClient(),
    group,
    topic,
    store,
    partitioner,
    to: { store: to },
  });
  expect(moved).toMatchObject([{ partition: 0, offsets: { [`${topic}/0`]: '3' } }]);
  expect(moved[0]!.commits).toBeGreaterThanOrEqual(2);
  const member = job.start({ store: to, changelog: true, partitioner });
  await job.sendKeys(1, 'b');
  await job.step(member, '', 'a1 b1 a2 b2');
});

it('spends most of a backlog on messages, however slow its checkpoints are without a changelog', async () => {
  const job = await freshJob(1);
  await job.sendKeys(0, 'a'.repeat(11_000));
  const store = job.intercepted(
    ({ method, name }) => method !== 'get' && name.startsWith('heads/') && sleep(300),
  );
  const member = job.start({ store, checkpointIntervalMs: 1, handler: () => sleep(10) });
  await member.until(() => expect(member.seen('checkpointed')).toHaveLength(1));
  await sleep(1000);
  expect(member.seen('checkpointed')).toHaveLength(1);
});
