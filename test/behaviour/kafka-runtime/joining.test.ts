import { readCheckpoint } from 'keygroups';
import type { ConsumerOptions, KafkaMessage } from 'keygroups/kafka';
import { describe, expect, it } from 'vitest';
import { coded } from '../../support/coded.js';
import { freshJob, gate, patchedClient } from '../../support/kafka-consumer.js';
import { clusterClient, clusterTopic } from '../../support/test-cluster.js';

const at = (...times: number[]) => times.map((timestamp) => ({ partition: 0, key: 'k', timestamp }));

describe('several topics', () => {
  it('interleaves backlogs by timestamp, however slowly one arrives, with ties in the order given', async () => {
    const [job, other] = await Promise.all([freshJob(1), clusterTopic(1)]);
    for (const time of [1, 4, 5, 9]) await job.send(at(time));
    for (const time of [2, 3, 5, 6]) await other.send(at(time));
    const client = patchedClient(
      (real) => ({
        async read(request) {
          if (request.topic === other.topic) await new Promise((resolve) => setTimeout(resolve, 20));
          return real.read(request);
        },
      }),
      clusterClient({ tinyReads: true }),
    );
    const seen: string[] = [];
    const handler = ({ topic, timestamp }: KafkaMessage) =>
      seen.push(`${topic === job.topic ? 'a' : 'b'}${timestamp}`);
    const member = job.start({ topics: [other.topic, job.topic], client, handler });
    await member.until(() => expect(seen.join(' ')).toBe('a1 b2 b3 a4 b5 a5 b6 a9'));
    await member.stop();
    expect([await job.committedOffsets(), member.backends.get(0)!.length]).toEqual([[4], 1]);
  });

  it('does not take an input that has stopped answering for an idle one', async () => {
    const [job, other] = await Promise.all([freshJob(1), clusterTopic(1)]);
    const answering = gate();
    const reads = { [job.topic]: 0, [other.topic]: 0 };
    const client = patchedClient((real) => ({
      async read(request) {
        if (request.topic === job.topic && request.offset > 0n) reads[job.topic]!++;
        if (request.topic === other.topic && ++reads[other.topic]! > 1) await answering.passed;
        return real.read(request);
      },
    }));
    const seen: number[] = [];
    const member = job.start({
      topics: [job.topic, other.topic],
      client,
      handler: (one) => seen.push(one.timestamp),
    });
    await member.until(() => expect(reads[other.topic]).toBe(2));
    await other.send(at(1));
    await job.send(at(2));
    await member.until(() => expect(reads[job.topic]).toBeGreaterThan(0));
    answering.open();
    await member.until(() => expect(seen).toEqual([1, 2]));
  });

  it('keeps its state when topics are added, reordered and removed', async () => {
    const topics = await Promise.all([freshJob(1), freshJob(1)]);
    // The topic that is added sorts first, so a new job would be named after it.
    const [added, job] = topics.toSorted((a, b) => (a.topic < b.topic ? -1 : 1));
    const lists = [[job!], [job!, added!], [added!, job!], [added!], [job!]];
    for (const list of lists) {
      for (const one of list) await one.sendKeys(0, 'a');
      const member = job!.start({ topics: list.map(({ topic }) => topic) });
      await member.until(() => expect(member.handled).toHaveLength(list.length));
      await member.stop();
    }
    expect(await job!.stored(0)).toEqual({ offset: 4, counts: { a: 7 } });
    expect(await readCheckpoint(`${job!.store}/${added!.topic}-0`)).toBeUndefined();
  });

  it("leaves no trace in a topic's store when it is refused another group's state", async () => {
    const job = await freshJob(1);
    const other = await freshJob(1, job.store);
    const owner = job.start();
    await owner.until(() => expect(owner.seen('checkpointed')).toEqual([0]));
    await owner.stop();
    await expect(other.start({ topics: [job.topic, other.topic] }).done).rejects.toThrow(
      coded('INVALID', /belongs to the group/),
    );
    await other.sendKeys(0, 'a');
    const alone = other.start();
    await alone.until(() => expect(alone.handled).toEqual(['0@0']));
  });

  it('refuses two topics that both have state, and unequal partition counts, without joining', async () => {
    const job = await freshJob(1);
    const [other, wide] = await Promise.all([freshJob(1, job.store), clusterTopic(2)]);
    const client = patchedClient(() => ({ join: () => expect.unreachable() }));
    await expect(
      job.start({ topics: [job.topic, wide.topic], client, outageTimeoutMs: 0 }).done,
    ).rejects.toThrow(coded('INVALID', /equal numbers of partitions/));
    for (const member of [job.start(), other.start()]) {
      await member.until(() => expect(member.seen('checkpointed')).toEqual([0]));
      await member.stop();
    }
    await expect(job.start({ topics: [job.topic, other.topic] }).done).rejects.toThrow(
      coded('INVALID', /both/),
    );
  });
});

describe('ticks', () => {
  it('is not caught up once a topic has grown, since a new partition may have a backlog', async () => {
    const job = await freshJob(1);
    const client = patchedClient((real) => ({
      async join(request) {
        const { signal } = new AbortController(); // The group never hears of it.
        return { ...(await real.join(request)), revoked: signal, lost: signal };
      },
    }));
    const ticks: boolean[] = [];
    const member = job.start({
      client,
      tickIntervalMs: 5,
      onTick: (_, { caughtUp }) => ticks.push(caughtUp),
    });
    await member.until(() => expect(ticks.at(-1)).toBe(true));
    await job.grow(2);
    await member.until(() => expect(ticks.slice(-10)).toEqual(Array(10).fill(false)));
  });

  it('checkpoints a tick that only drops a large state', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'a');
    const first = job.start({
      handler(_, backend) {
        for (let field = 0; field < 5000; field++) backend.map('large').set('k', field, field);
      },
    });
    await first.until(() => expect(first.handled).toHaveLength(1));
    await first.stop();
    let ticks = 0;
    const second = job.start({ tickIntervalMs: 1, onTick: (backend) => [backend.drop('large'), ticks++] });
    await second.until(() => expect(ticks).toBeGreaterThan(0));
    await second.stop();
    expect(await job.start().query('k', (backend) => backend.states())).toEqual([]);
  });

  it('is caught up only once the backlog is handled, and keeps the stream time through a restart', async () => {
    const job = await freshJob(1);
    await job.send(at(...Array.from({ length: 40 }, (_, i) => 1000 - Math.abs(i - 30))));
    let handled = 0;
    const ticks = new Set<string>();
    const options: Partial<ConsumerOptions> = {
      tickIntervalMs: 5,
      async handler() {
        await new Promise((resolve) => setTimeout(resolve, 3));
        handled++;
      },
      onTick(_, { caughtUp, streamTime }) {
        ticks.add(caughtUp ? `after ${handled} at ${streamTime}` : 'behind');
      },
    };
    const first = job.start(options);
    await first.until(() => expect([...ticks]).toEqual(['behind', 'after 40 at 1000']));
    await first.stop();
    ticks.clear();
    await job.start(options).until(() => expect(ticks).toContain('after 40 at 1000'));
  });

  it('is not caught up while reads are silent and the log grows, or while the broker is', async () => {
    const job = await freshJob(1);
    const broker = { reads: true, bounds: true, silenced: false };
    const client = patchedClient((real) => ({
      read: (request) => (broker.reads ? real.read(request) : new Promise(() => (broker.silenced = true))),
      bounds: (request) => (broker.bounds ? real.bounds(request) : Promise.reject(new Error('down'))),
    }));
    const ticks: boolean[] = [];
    const member = job.start({
      client,
      tickIntervalMs: 5,
      onTick: (_, { caughtUp }) => ticks.push(caughtUp),
    });
    const becomes = (caughtUp: boolean) => member.until(() => expect(ticks.at(-1)).toBe(caughtUp));
    await becomes(true);
    broker.bounds = broker.reads = false;
    await becomes(false);
    broker.bounds = true;
    await becomes(true);
    await member.until(() => expect(broker.silenced).toBe(true));
    await job.sendKeys(0, 'a');
    await becomes(false);
  });

  it('checkpoints what a tick writes, and nothing for one that only reads', async () => {
    const job = await freshJob(1);
    const tick = { count: 0, writes: false };
    const member = job.start({
      tickIntervalMs: 2,
      checkpointIntervalMs: 5,
      onTick(backend) {
        tick.count++;
        if (tick.writes) backend.value('counts').set('tick', 1);
        else backend.value('counts').get('tick');
        tick.writes = false;
      },
    });
    await member.until(() => expect(member.seen('checkpointed')).toEqual([0]));
    const before = tick.count;
    await member.until(() => expect(tick.count).toBeGreaterThan(before + 20));
    expect(member.seen('checkpointed').length).toBeLessThan(3); // The first read may learn the leader epoch.
    tick.writes = true;
    await member.until(async () => expect(await job.stored(0)).toEqual({ offset: 0, counts: { tick: 1 } }));
  });

  it('stops the consumer, without its half-made changes, if it throws', async () => {
    const job = await freshJob(1);
    const member = job.start({
      tickIntervalMs: 1,
      onTick(backend) {
        backend.value('counts').set('half', 1);
        throw new Error('poison');
      },
    });
    await expect(member.done).rejects.toThrow(coded('HANDLER', /onTick failed.*poison/));
    expect((await job.stored(0)).counts).toEqual({});
  });
});

describe('a client that lacks a member', () => {
  it.each(['append', 'describe', 'partitionCount', 'topicId', 'memberCount', 'producer'])(
    'is refused for %s, without joining',
    async (name) => {
      const job = await freshJob(1);
      const client = patchedClient(() => ({ [name]: undefined, join: () => expect.unreachable() }));
      await expect(job.start({ client }).done).rejects.toThrow(
        coded('UNSUPPORTED', new RegExp(`lacks ${name};`)),
      );
    },
  );

  it('is refused for a field of a result', async () => {
    const job = await freshJob(1);
    const client = patchedClient((real) => ({
      read: async (request) => ({ ...(await real.read(request))!, highWatermark: undefined as never }),
    }));
    await expect(job.start({ client }).done).rejects.toThrow(
      coded('UNSUPPORTED', /read lacks highWatermark/),
    );
  });
});
