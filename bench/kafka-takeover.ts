import assert from 'node:assert/strict';
import { randomBytes, randomUUID } from 'node:crypto';
import { subscribe } from 'node:diagnostics_channel';
import { join } from 'node:path';
import { openBackend, openJob } from 'keygroups';
import type { ConsumerOptions, KafkaClient } from 'keygroups/kafka';
import { clientOf, createTopic, type KafkaBench, send, startMember } from './kafka-setup.js';
import { median, progress } from './measure.js';

export interface Takeover {
  ms: number;
  bytesDownloaded: number;
}
export type Takeovers = Record<'cold' | 'lazy' | 'local' | 'standby', Takeover>;

interface Job {
  readonly bench: KafkaBench;
  readonly group: string;
  readonly topic: string;
}

/** When each event last happened, by `<dir> <event>`. */
const eventTimes = new Map<string, number>();
subscribe('keygroups:partition', (message) => {
  const { dir, event } = message as { dir: string; event: string };
  eventTimes.set(`${dir} ${event}`, performance.now());
});

/** The one partition stays with the member that has it. */
const client = ({ bench }: Job): KafkaClient => clientOf(bench, { heartbeatIntervalMs: 100 });
const update = ({ bench, topic }: Job, count: number): Promise<void> =>
  send(topic, count, (index) => ({
    key: `user-${index * Math.floor(bench.stateKeys / count)}`,
    value: randomBytes(50),
  }));

function start(job: Job, dir: string, options: Pick<ConsumerOptions, 'client' | 'standby' | 'lazy'>) {
  const seen: { handled: number; takeover?: Takeover } = { handled: 0 };
  const member = startMember({
    group: job.group,
    topic: job.topic,
    store: job.bench.store,
    ...options,
    dir,
    checkpointIntervalMs: 3_600_000,
    handler({ key, value }, backend) {
      const state = backend.value<{ count: number; last: Buffer }>('users');
      const user = key!.toString();
      state.set(user, { count: (state.get(user)?.count ?? 0) + 1, last: value! });
      if (seen.handled++ > 0) return;
      const ms = performance.now() - eventTimes.get(`${dir} assigned`)!;
      assert.equal(backend.restored.lazy, options.lazy ?? false);
      assert(state.get(user)!.count > 1, 'the key lost its count');
      seen.takeover = { ms, bytesDownloaded: backend.restored.bytesDownloaded };
    },
  });
  return {
    ...member,
    /** Resolves to how its first message came about, once it has handled `count` and stopped. */
    async finish(count: number): Promise<Takeover> {
      await member.until(() => seen.handled === count);
      await member.stop();
      return seen.takeover!;
    },
  };
}

export async function measureTakeovers(bench: KafkaBench): Promise<Takeovers> {
  const job = { group: randomUUID(), topic: await createTopic(1), bench };
  const newDir = (): string => join(bench.dir, randomUUID());
  const runAlone = async (where: string, lazy = false): Promise<Takeover> => {
    await update(job, 1);
    return start(job, where, { client: client(job), lazy }).finish(1);
  };
  await seed(job, newDir());
  const rounds: Takeovers[] = [];
  for (let round = 0; round <= bench.runs; round++) {
    progress(round === 0 ? 'Takeover, rehearsing' : `Takeover, run ${round} of ${bench.runs}`);
    const ownerDir = newDir();
    const lazy = await runAlone(newDir(), true);
    const cold = await runAlone(ownerDir);
    const local = await runAlone(ownerDir);
    rounds.push({ cold, lazy, local, standby: await failOver(job, ownerDir, newDir()) });
  }
  rounds.shift();
  const column = (kind: keyof Takeovers): Takeover => ({
    ms: median(rounds.map((round) => round[kind].ms)),
    bytesDownloaded: median(rounds.map((round) => round[kind].bytesDownloaded)),
  });
  return { cold: column('cold'), lazy: column('lazy'), local: column('local'), standby: column('standby') };
}

/** Writes the state directly, which is much quicker than sending a message for each key. */
async function seed({ bench, topic }: Job, dir: string): Promise<void> {
  const store = `${bench.store}/${topic}-0`;
  const job = await openJob({ store });
  const backend = await openBackend({ store, dir, shards: 1 });
  const users = backend.value('users');
  for (let user = 0; user < bench.stateKeys; user++)
    users.set(`user-${user}`, { count: 1, last: randomBytes(50) });
  await job.checkpoint([backend], { offsets: { [`${topic}/0`]: '0' } });
  await backend.close();
  await job.close();
}

/** The standby is one checkpoint behind when the owner leaves, and a message is waiting for it. */
async function failOver(job: Job, ownerDir: string, standbyDir: string): Promise<Takeover> {
  const leavesOneMessage: KafkaClient = {
    async connect() {
      const connection = await client(job).connect();
      return { ...connection, close: () => update(job, 1).then(() => connection.close()) };
    },
  };
  eventTimes.clear();
  const owner = start(job, ownerDir, { client: leavesOneMessage });
  await owner.until(() => eventTimes.has(`${ownerDir} restored`));
  const standby = start(job, standbyDir, { client: client(job), standby: [0] });
  await standby.until(() => eventTimes.has(`${standbyDir} warmed`));
  const changedKeys = Math.ceil(job.bench.stateKeys / 100);
  await update(job, changedKeys);
  await owner.finish(changedKeys);
  return standby.finish(1);
}
