import { randomBytes } from 'node:crypto';
import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { cpSync, renameSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { openBackend, openJob } from 'keygroups';
import type { ConsumerOptions } from 'keygroups/kafka';
import { expect, it, onTestFinished } from 'vitest';
import { HeldArrival } from '../../support/background.js';
import { count, freshJob, gate } from '../../support/kafka-consumer.js';
import { tempDir } from '../../support/temp-dir.js';
import { eventually } from '../../support/test-cluster.js';

/** Whole files never arrive, so every cold read goes to the store. */
const staysRemote = () => new HeldArrival().options as Pick<ConsumerOptions, 'lazy' | 'lazyTuning'>;

/** Commits new table files for partition 0, in which `a` counts to `start`, and expires all earlier ones. */
async function seed(job: { store: string; topic: string }, start: number): Promise<void> {
  const store = join(job.store, `${job.topic}-0`);
  const writer = await openJob({ store, retain: 1 });
  const backend = await openBackend({ store, dir: tempDir(), from: null, shards: 1, memoryBytes: 2 ** 20 });
  backend.value('counts').set('a', start);
  backend.value('keygroups:outbox').set('span', { start: 1, end: 1 });
  for (let key = 0; key < 2000; key++) backend.value('ballast').set(key, randomBytes(1000));
  await eventually(() => expect(backend.stats().tableBytes).toBeGreaterThan(0));
  await writer.checkpoint([backend], { offsets: { [`${job.topic}/0`]: '0' } });
  await writer.collect();
  await backend.close();
  await writer.close();
}

/** Its handler waits for `open`, and then reads a key that it has to fetch. */
async function waitingMember() {
  const job = await freshJob(1);
  await seed(job, 100);
  await job.sendKeys(0, 'a');
  const { passed, open } = gate();
  const handler: ConsumerOptions['handler'] = (message, backend) =>
    passed.then(() => count(message, backend));
  const member = job.start({ ...staysRemote(), handler });
  await member.until(() => expect([member.handled, member.seen('checkpointed')]).toEqual([['0@0'], [0]]));
  expect(member.backends.get(0)![0]!.stats().shardsRemote).toBe(1);
  return { job, member, open };
}

it('fetches for the last handler of a stop, and checkpoints, before the files are here', async () => {
  const { job, member, open } = await waitingMember();
  const stopping = member.stop();
  open();
  await stopping;
  expect(await job.stored(0)).toEqual({ offset: 1, counts: { a: 101 } });
});

it('reopens, instead of blaming the handler, when a newer job has expired what it fetches from', async () => {
  const { job, member, open } = await waitingMember();
  await seed(job, 200);
  open();
  await member.until(() => expect(member.handled).toEqual(['0@0', '0@0']));
  expect(await member.query('a', (backend) => backend.value('counts').get('a'))).toBe(201);
});

it('reopens when the first read of its outbox fails', async () => {
  const job = await freshJob(1);
  await seed(job, 100);
  // What the store holds once a job that is newer than the member's has committed.
  const later = { ...job, store: tempDir() };
  cpSync(job.store, later.store, { recursive: true });
  for (const start of [150, 200]) await seed(later, start);
  const name = `${job.topic}-0`;
  const overtake = (): void => {
    unsubscribe('keygroups:restore', overtake);
    rmSync(join(job.store, name), { recursive: true });
    renameSync(join(later.store, name), join(job.store, name));
  };
  subscribe('keygroups:restore', overtake);
  onTestFinished(() => void unsubscribe('keygroups:restore', overtake));
  const member = job.start(staysRemote());
  expect(await member.query('a', (backend) => backend.value('counts').get('a'))).toBe(200);
});

it.each(['catches the error', 'is left to onError'])(
  'reopens, and checkpoints no half of a change, when the store fails between two writes and that %s',
  async (how) => {
    const job = await freshJob(1);
    await seed(job, 100);
    await job.sendKeys(0, 'a');
    const store = join(job.store, `${job.topic}-0`, 'data');
    const caught: unknown[] = [];
    const member = job.start({
      ...staysRemote(),
      ...(how === 'is left to onError' && { onError: 'skip' }),
      handler(_, backend) {
        const counts = backend.value<number>('counts');
        counts.update('a', (balance) => balance! - 1);
        const fails = member.handled.length === 1;
        if (fails) renameSync(store, `${store}-away`);
        try {
          expect([...backend.value('ballast').entries()]).toHaveLength(2000);
          counts.set('b', 1);
        } catch (error) {
          caught.push(error);
          if (how === 'is left to onError') throw error;
        } finally {
          if (fails) renameSync(`${store}-away`, store);
        }
      },
    });
    await member.until(() => expect(member.handled).toEqual(['0@0', '0@0']));
    await member.stop();
    expect(caught).toMatchObject([{ name: 'KeyGroupsError' }]);
    expect(await job.stored(0)).toEqual({ offset: 1, counts: { a: 99, b: 1 } });
  },
);
