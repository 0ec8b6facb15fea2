import { setImmediate as nextTurn } from 'node:timers/promises';
import { describe, expect, it } from 'vitest';
import { count, freshJob, gate, listenTo } from '../../support/kafka-consumer.js';

describe('checkpoints', () => {
  it('checkpoints on shutdown, so that a restart replays nothing', async () => {
    const job = await freshJob(2);
    await job.sendKeys(0, 'aab');
    await job.sendKeys(1, 'c');
    const first = job.start();
    await first.until(() => expect(first.handled).toHaveLength(4));
    await first.stop();
    expect(await job.stored(0)).toEqual({ offset: 3, counts: { a: 2, b: 1 } });
    expect(await job.committedOffsets()).toEqual([3, 1]);

    await job.sendKeys(0, 'a');
    const second = job.start();
    await second.until(() => expect(second.handled).toContain('0@3'));
    await second.stop();
    expect(second.handled).toEqual(['0@3']);
    expect(await job.stored(0)).toEqual({ offset: 4, counts: { a: 3, b: 1 } });
    expect(second.seen('checkpointed')).toEqual([0]); // The idle partition wrote nothing.
  });

  it("follows the checkpoint, not Kafka's committed offset, and corrects that", async () => {
    const job = await freshJob(2);
    for (const partition of [0, 1]) await job.sendKeys(partition, 'aa');
    const first = job.start();
    await first.until(() => expect(first.handled).toHaveLength(4));
    await first.stop();
    await job.sendKeys(0, 'bb');
    await job.setOffsets([4, 0]);

    const second = job.start();
    await second.until(() => expect(second.handled).toEqual(['0@2', '0@3']));
    await second.until(async () => expect(await job.committedOffsets()).toEqual([2, 2]));
  });

  it('commits an offset to Kafka only once its checkpoint is stored, and processes meanwhile', async () => {
    const job = await freshJob(1);
    const commit = gate();
    let hold = false;
    let held = false;
    const store = job.intercepted(({ method, name }) => {
      if (!hold || method !== 'create' || !name.startsWith('heads/')) return;
      held = true;
      return commit.passed;
    });
    const member = job.start({ store, checkpointIntervalMs: 20 });
    await member.until(async () => expect(await job.committedOffsets()).toEqual([0]));
    hold = true;
    await job.sendKeys(0, 'a');
    await member.until(() => expect(held).toBe(true));
    await job.sendKeys(0, 'b');
    await member.until(() => expect(member.handled).toHaveLength(2));
    const whileHeld = await job.committedOffsets();
    commit.open();
    expect(whileHeld).toEqual([0]);
    await member.until(async () => expect(await job.committedOffsets()).toEqual([2]));
  });

  it('never cuts inside an async handler', async () => {
    const job = await freshJob(1);
    const member = job.start({
      checkpointIntervalMs: 1,
      retain: 1000,
      async handler(message, backend) {
        count(message, backend);
        await new Promise((resolve) => setTimeout(resolve, 3));
      },
    });
    await job.sendKeys(0, 'a'.repeat(10_000));
    const offsets = new Set<number>();
    while (offsets.size < 5) {
      const { offset, counts } = await job.stored(0);
      if (offset <= 0) continue;
      expect(counts).toEqual({ a: offset });
      offsets.add(offset);
    }
    await member.stop();
    const { length } = member.handled;
    expect(await job.stored(0)).toEqual({ offset: length, counts: { a: length } });
  });

  it('drains an async handler on shutdown, and runs other partitions while it waits', async () => {
    const job = await freshJob(2);
    const slow = gate();
    await job.sendKeys(0, 'ab');
    const member = job.start({
      async handler(message, backend) {
        if (message.partition === 0) await slow.passed;
        count(message, backend);
      },
    });
    await member.until(() => expect(member.handled).toEqual(['0@0']));
    await job.sendKeys(1, 'c');
    await member.until(() => expect(member.handled).toEqual(['0@0', '1@0']));
    const stopping = member.stop();
    await member.until(() => expect(member.open()).toEqual([0]));
    slow.open();
    await stopping;
    expect(await job.stored(0)).toEqual({ offset: 1, counts: { a: 1 } });
  });

  it('checkpoints and stops in the middle of a batch for a synchronous handler', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'a'.repeat(10_000));
    const member = job.start({
      checkpointIntervalMs: 1,
      handler(message, backend) {
        count(message, backend);
        Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 5);
      },
    });
    await member.until(async () => expect((await job.committedOffsets())[0]).toBeGreaterThan(0));
    await member.stop();
    const { length } = member.handled;
    expect(length).toBeLessThan(10_000);
    expect(await job.stored(0)).toEqual({ offset: length, counts: { a: length } });
  });

  it('moves its offset over transaction markers and aborted messages', async () => {
    const job = await freshJob(1);
    for (const [key, end] of [
      ['a', 'commit'],
      ['b', 'abort'],
      ['a', 'commit'],
      ['b', 'abort'],
    ] as const) {
      await job.sendInTransaction([{ key }], end);
    }
    const member = job.start({ checkpointIntervalMs: 20 });
    await member.until(async () => expect(await job.committedOffsets()).toEqual([8]));
    expect(await job.stored(0)).toEqual({ offset: 8, counts: { a: 2 } });
  });

  it('awaits prefetch before the messages of its batch', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'ab');
    const calls: string[] = [];
    const member = job.start({
      async prefetch(messages, backend) {
        const keys = messages.map(({ key }) => String(key));
        await backend.value('counts').prefetch(keys);
        calls.push(`prefetched ${keys.join()}`);
      },
      handler: ({ key }) => calls.push(String(key)),
    });
    await member.until(() => expect(calls).toEqual(['prefetched a,b', 'a', 'b']));
  });
});

describe('a handler that fails', () => {
  const cause = Object.assign(new Error('poison'), { code: 'FENCED' });
  const throwing = (): never => {
    throw cause;
  };

  it.each([
    ['throws', throwing],
    ['rejects', () => nextTurn().then(throwing)],
  ])('stops the consumer without its half-made changes when it %s', async (_, fail) => {
    const job = await freshJob(2);
    await job.sendKeys(0, 'a');
    await job.sendKeys(1, 'c');
    const member = job.start({
      checkpointIntervalMs: 1,
      handler(message, backend) {
        count(message, backend);
        return String(message.key) === 'x' ? fail() : undefined;
      },
    });
    await member.until(async () => expect(await job.committedOffsets()).toEqual([1, 1]));
    await job.sendKeys(0, 'axa');
    await expect(member.done).rejects.toMatchObject({
      code: 'HANDLER',
      cause,
      message: expect.stringContaining(`offset 2 of ${job.topic}-0`),
    });
    const { offset, counts } = await job.stored(0);
    expect(counts).toEqual({ a: offset });
    expect(await job.memberCount()).toBe(0);

    const fixed = job.start({ dir: member.dir });
    await fixed.until(() => expect(fixed.handled).toContain('0@3'));
    await fixed.stop();
    expect(await job.stored(0)).toEqual({ offset: 4, counts: { a: 3, x: 1 } });
  });

  it('stops the consumer if it is prefetch', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'a');
    await expect(job.start({ prefetch: throwing }).done).rejects.toMatchObject({ code: 'HANDLER', cause });
  });
});

describe('outages', () => {
  async function withFlakyStore(options: { checkpointIntervalMs?: number; outageTimeoutMs?: number }) {
    const job = await freshJob(1);
    const storage = { down: true };
    const errors = listenTo('keygroups:background-error');
    const tasks = () => errors.map(({ task }) => task);
    const store = job.intercepted(({ name }) => {
      // The store's id is read before the join, so the outage begins after that.
      if (storage.down && name !== 'kafka/store-id') throw new Error('down');
    });
    storage.down = options.outageTimeoutMs === undefined;
    return { job, storage, tasks, member: job.start({ store, ...options }) };
  }

  it('retries a restore and a checkpoint that the store fails', async () => {
    const { job, storage, tasks, member } = await withFlakyStore({ checkpointIntervalMs: 20 });
    await member.until(() => expect(tasks()).toContain(`restore ${job.topic}-0`));
    storage.down = false;
    await member.until(() => expect(member.seen('checkpointed')).toEqual([0]));
    storage.down = true;
    await job.sendKeys(0, 'aa');
    await member.until(() => expect(tasks()).toContain(`checkpoint ${job.topic}-0`));
    storage.down = false;
    await member.until(async () => expect(await job.committedOffsets()).toEqual([2]));
    expect(await job.stored(0)).toEqual({ offset: 2, counts: { a: 2 } });
    expect(member.handled).toHaveLength(2);
  });

  it('stops when the store has failed for outageTimeoutMs', async () => {
    const { job, storage, member } = await withFlakyStore({ checkpointIntervalMs: 20, outageTimeoutMs: 100 });
    await member.until(() => expect(member.seen('checkpointed')).toEqual([0]));
    storage.down = true;
    await job.sendKeys(0, 'a');
    await expect(member.done).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  });

  it('says so when the checkpoint on shutdown fails', async () => {
    const { job, storage, member } = await withFlakyStore({ outageTimeoutMs: 60_000 });
    await job.sendKeys(0, 'a');
    await member.until(() => expect([member.handled, member.seen('checkpointed')]).toEqual([['0@0'], [0]]));
    storage.down = true;
    await expect(member.stop()).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  });
});
