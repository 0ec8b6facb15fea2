import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import type { PartitionStatus } from 'keygroups/kafka';
import { expect, it, onTestFinished, vi } from 'vitest';
import { freshJob, type TestJob } from '../../support/kafka-consumer.js';
import { eventually } from '../../support/kafka.js';
import { freshBucket, minioEnv } from '../../support/minio.js';
import { tempDir } from '../../support/temp-dir.js';
import { clusterTopic, readTopic } from '../../support/test-cluster.js';

const PARTITIONS = Array.from({ length: 6 }, (_, partition) => partition);

type Phase = PartitionStatus['phase'];

interface Member {
  readonly child: ChildProcess;
  readonly dir: string;
  readonly exited: Promise<unknown[]>;
  /** The partitions that it has checkpointed since it last restored them, and still holds. */
  readonly working: Set<number>;
  output: string;
}

let spawned = 0;

/** Two members have a changelog, the next two have none, and so on. So partitions move in all four ways. */
function spawnMember(
  { topic, group, store, output }: TestJob & { output: string },
  { dir = tempDir(), ...more }: { dir?: string; standby?: 'all'; dieWhile?: Phase } = {},
): Member {
  const changelog = spawned++ % 4 < 2;
  const options = JSON.stringify({ topic, group, store, dir, changelog, ...more, outputTopics: [output] });
  const child = fork(new URL('chaos-member.js', import.meta.url), [options], { silent: true, execArgv: [] });
  const member: Member = {
    child,
    dir,
    exited: once(child, 'close'),
    working: new Set(),
    output: '',
  };
  for (const stream of [child.stdout!, child.stderr!]) stream.on('data', (text) => (member.output += text));
  child.on('message', ({ event, partition }: { event: string; partition: number }) => {
    if (event === 'checkpointed') member.working.add(partition);
    if (event === 'released' || event === 'fenced') member.working.delete(partition);
  });
  onTestFinished(async () => {
    child.kill('SIGKILL');
    await member.exited;
  });
  return member;
}

/** Waits until exactly these members share the partitions and checkpoint each of them. */
async function settled(...members: Member[]): Promise<void> {
  const crashed = members.map(async ({ exited }, i) => {
    await exited;
    throw new Error(`A member exited: ${members[i]!.output}`);
  });
  const shared = eventually(() => {
    expect(members.flatMap(({ working }) => [...working]).sort((a, b) => a - b)).toEqual(PARTITIONS);
    for (const { working } of members) expect(working.size).toBe(PARTITIONS.length / members.length);
  });
  await Promise.race([shared, ...crashed]);
}

/** It has to exit by itself, so anything that the library leaves open fails this. */
async function leave(member: Member): Promise<void> {
  member.child.kill('SIGTERM');
  expect({ exit: await member.exited, output: member.output }).toEqual({ exit: [0, null], output: '' });
}

function killWhile(dieWhile: Phase, member: Member): Promise<void> {
  member.child.send({ dieWhile });
  return died(member);
}

async function died(member: Member): Promise<void> {
  expect({ exit: await member.exited, output: member.output }).toEqual({
    exit: [null, 'SIGKILL'],
    output: '',
  });
}

it(
  'counts and emits exactly, with and without a changelog, while members join, leave, are paused, and are killed in the middle of a handover',
  { timeout: 400_000 },
  async () => {
    for (const [name, value] of Object.entries(minioEnv())) vi.stubEnv(name, value);
    const { topic: output } = await clusterTopic(2);
    const job = { ...(await freshJob(PARTITIONS.length, (await freshBucket()).url)), output };
    const expected: Record<string, number> = {};
    const producing = new AbortController();
    onTestFinished(() => producing.abort());
    const produced = (async () => {
      while (!producing.signal.aborted) {
        const keys = Array.from({ length: 100 }, () => `key-${Math.floor(Math.random() * 1000)}`);
        await job.send(
          keys.map((key) => ({ key, value: String((expected[key] = (expected[key] ?? 0) + 1)) })),
        );
        await sleep(40);
      }
    })();

    let a = spawnMember(job);
    await settled(a);
    let b = spawnMember(job, { standby: 'all' });
    await settled(a, b);

    // The next owner dies as it warms, and then as it restores.
    let c = spawnMember(job, { dieWhile: 'warming' });
    await died(c);
    c = spawnMember(job, { dir: c.dir, dieWhile: 'restoring' });
    await died(c);
    await settled(a, b);

    // The owner dies while the next one warms.
    c = spawnMember(job, { dir: c.dir });
    await killWhile('leaving', a);
    await settled(b, c);
    a = spawnMember(job, { dir: a.dir }); // Its files hold writes that no checkpoint has.
    await settled(a, b, c);

    c.child.kill('SIGSTOP');
    await settled(a, b);
    c.child.kill('SIGCONT');
    await settled(a, b, c);

    await leave(b);
    await settled(a, c);

    // All at once: one owner dies as it closes a partition for a newcomer, and the other is paused.
    b = spawnMember(job, { dir: b.dir, standby: 'all' });
    await killWhile('closing', c);
    a.child.kill('SIGSTOP');
    await settled(b);
    a.child.kill('SIGCONT');
    c = spawnMember(job, { dir: c.dir });
    await settled(a, b, c);

    producing.abort();
    await produced;
    const total = Object.values(expected).reduce((sum, count) => sum + count);
    const committed = async () => (await job.committedOffsets()).reduce((sum, one) => sum + one);
    await expect.poll(committed, { timeout: 180_000 }).toBe(total); // A busy machine leaves a backlog.
    await Promise.all([a, b, c].map(leave));
    const stored = await Promise.all(PARTITIONS.map((partition) => job.stored(partition)));
    expect(Object.assign({}, ...stored.map(({ counts }) => counts))).toEqual(expected);

    await expect.poll(async () => (await readTopic(output)).length).toBeGreaterThanOrEqual(total);
    const emitted: Record<string, number> = {};
    const outOfTurn = (await readTopic(output)).filter(
      ({ key, value }) => Number(value) !== (emitted[String(key)] = (emitted[String(key)] ?? 0) + 1),
    );
    expect({ outOfTurn, emitted }).toEqual({ outOfTurn: [], emitted: expected });
  },
);
