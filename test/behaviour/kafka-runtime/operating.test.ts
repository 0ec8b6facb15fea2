import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import type { AddressInfo } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Backend } from 'keygroups';
import type { ConsumerOptions } from 'keygroups/kafka';
import { describe, expect, it, onTestFinished } from 'vitest';
import { serveStatus } from '../../../examples/orders/status.js';
import { coded } from '../../support/coded.js';
import { count, freshJob, gate, listenTo } from '../../support/kafka-consumer.js';
import { clusterTopic, readTopic } from '../../support/test-cluster.js';

const failOn =
  (bad: string): ConsumerOptions['handler'] =>
  (message, backend) => {
    count(message, backend);
    if (String(message.key) === bad) throw new Error('malformed');
  };
const hang = () => new Promise<never>(() => {});

describe('onError', () => {
  it('is named by the failure, with the message, and then gets the job past it', async () => {
    const job = await freshJob(1);
    const errors = listenTo('keygroups:background-error');
    await job.sendKeys(0, 'axb');
    const source = { code: 'HANDLER', topic: job.topic, partition: 0, offset: 1n };
    await expect(job.start({ handler: failOn('x') }).done).rejects.toMatchObject({
      ...source,
      message: expect.stringMatching(/malformed.*onError/),
    });
    const member = job.start({ handler: failOn('x'), onError: 'skip' });
    await member.until(() => expect(member.handled).toContain('0@2'));
    expect(member.status().partitions).toMatchObject([{ passedOver: 1, lag: 0 }]);
    await member.stop();
    expect(await job.stored(0)).toEqual({ offset: 3, counts: { a: 1, b: 1 } });
    expect(errors).toContainEqual(expect.objectContaining({ error: expect.objectContaining(source) }));
  });

  it('sends a dead letter once, with its source and error, and none of its own output', async () => {
    const [job, out, dead] = await Promise.all([freshJob(1), clusterTopic(1), clusterTopic(1)]);
    await job.send(['a', 'x', 'b'].map((key) => ({ key, value: `of ${key}`, timestamp: 1000 })));
    const options: Partial<ConsumerOptions> = {
      onError: { deadLetterTopic: dead.topic },
      checkpointIntervalMs: 5,
      async handler({ key }, _, { emit }) {
        const isBad = String(key) === 'x';
        emit({ topic: out.topic, key, value: 'v'.repeat(isBad ? 100_000 : 1) });
        if (!isBad) return sleep(20);
        // The sender takes the output of the first message out of the outbox meanwhile.
        await sleep(100);
        throw new Error('malformed');
      },
    };
    const replayed = job.start({
      ...options,
      checkpointIntervalMs: 3_600_000,
      stopTimeoutMs: 0,
      handler: (message, ...rest) => (message.offset === 2n ? hang() : options.handler!(message, ...rest)),
    });
    await replayed.until(() => expect(replayed.handled).toHaveLength(3));
    await replayed.stop();
    const member = job.start(options);
    await member.until(() => expect(member.status().partitions).toMatchObject([{ handled: 3 }]));
    await member.stop();
    await member.until(async () =>
      expect((await readTopic(out.topic)).map(({ key }) => String(key))).toEqual(['a', 'b']),
    );
    const letters = (await readTopic(dead.topic)).map(({ key, value, headers }) => ({
      record: `${String(key)}: ${String(value)}`,
      ...Object.fromEntries(Object.entries(headers).map(([name, one]) => [name, String(one)])),
    }));
    expect(letters).toEqual([
      {
        record: 'x: of x',
        'keygroups.topic': job.topic,
        'keygroups.partition': '0',
        'keygroups.offset': '1',
        'keygroups.timestamp': '1000',
        'keygroups.error': 'malformed',
      },
    ]);
  });

  it('takes back every kind of change', async () => {
    const job = await freshJob(1);
    const contents = (backend: Backend) => ({
      states: backend.states(),
      values: [...backend.value('values').entries()],
      fields: [...backend.map('fields').entries('k')],
      items: [...backend.list('items').values('k')],
      timers: [backend.timers('timers').peek(), ...backend.timers('timers').entries()],
      dropped: [...backend.value('dropped').entries()],
    });
    let before: unknown;
    const options: Partial<ConsumerOptions> = {
      onError: 'skip',
      handler({ key }, backend) {
        const [values, fields] = [backend.value('values', { ttlMs: 3_600_000 }), backend.map('fields')];
        const [items, timers] = [backend.list('items'), backend.timers('timers')];
        if (String(key) === 'a') {
          for (const name of ['changed', 'deleted']) values.set(name, 1);
          values.set('large', 'v'.repeat(2 ** 21));
          for (let field = 0; field < 9000; field++) fields.set('k', field, field);
          items.pushAll('k', [1, 2]);
          for (const time of [5, 6]) timers.set('k', time);
          backend.value('dropped').set('k', 1);
          return void (before = contents(backend));
        }
        for (const name of ['changed', 'changed', 'large', 'new']) values.set(name, 2);
        values.delete('deleted');
        fields.clear('k');
        items.clear('k');
        items.push('k', [...items.values('k')].length);
        for (const time of [1, 6, ...Array.from(timers.due(5), () => 2)]) timers.set('k', time);
        backend.drop('dropped');
        backend.list('dropped').push('k', 1);
        backend.value('unheard of').set('k', 1);
        throw new Error('malformed');
      },
    };
    await job.sendKeys(0, 'axx');
    const first = job.start(options);
    await first.until(() => expect(first.status().partitions).toMatchObject([{ handled: 3, passedOver: 2 }]));
    expect(await first.query('k', contents)).toEqual(before);
    await first.stop();
    expect(await job.start().query('k', contents)).toEqual(before);
  });

  it('passes over nothing for a missing topic, or a handler that fails because it was stopped', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'a');
    const missing = job.start({
      onError: 'skip',
      handler: (_, __, { emit }) => emit({ topic: `${job.topic}-missing`, value: '' }),
    });
    await expect(missing.done).rejects.toThrow(coded('HANDLER', /missing/));
    const stopped = job.start({
      onError: 'skip',
      handler: (_, __, { signal }) => sleep(3_600_000, 0, { signal }).catch(() => JSON.parse('{')),
    });
    await stopped.until(() => expect(stopped.handled).toEqual(['0@0']));
    await stopped.stop();
    expect((await job.stored(0)).offset).toBe(0);
  });
});

describe('handlerTimeoutMs', () => {
  it.each(['handler', 'onTick', 'onOpen', 'prefetch'])('stops the consumer for a hung %s', async (name) => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'a');
    const options = { stopTimeoutMs: 3_600_000, tickIntervalMs: 5, onError: 'skip' } as const;
    const member = job.start({ ...options, handlerTimeoutMs: 300, handler() {}, [name]: hang });
    await expect(member.done).rejects.toThrow(
      coded('HANDLER', new RegExp(`${name} failed.*handlerTimeoutMs`)),
    );
  });

  it('times each call by itself', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'a'.repeat(30));
    const member = job.start({ handlerTimeoutMs: 1000, handler: () => sleep(40) });
    await member.until(() => expect(member.status().partitions).toMatchObject([{ handled: 30 }]));
  });
});

describe('status', () => {
  it('follows each phase, and the lag of a partition whose handler hangs', async () => {
    const job = await freshJob(2);
    const [restoring, opening, handling] = [gate(), gate(), gate()];
    const member = job.start({
      store: job.intercepted(({ partition }) => partition === 1 && restoring.passed),
      onOpen: (_, { partition }) => partition === 1 && opening.passed,
      handler: ({ partition }) => partition === 1 && handling.passed,
    });
    const becomes = (ready: boolean, ...partitions: object[]) =>
      member.until(() => expect(member.status()).toMatchObject({ ready, partitions }));
    expect(member.status()).toEqual({ ready: false, partitions: [] });
    await becomes(false, { partition: 0, phase: 'running' }, { partition: 1, phase: 'restoring' });
    restoring.open();
    await becomes(false, {}, { phase: 'opening' });
    opening.open();
    await job.sendKeys(0, 'a');
    for (const lag of [1, 2, 3, 4]) {
      await job.sendKeys(1, 'a');
      await becomes(true, { lag: 0, handled: 1 }, { phase: 'running', lag, handled: 0 });
    }
    const [moving, stuck] = JSON.parse(JSON.stringify(member.status())).partitions;
    expect(moving).toMatchObject({
      lastCommitAt: expect.any(Number),
      waitingOutput: 0,
      stats: { writes: 0 },
    });
    expect(Date.now() - stuck.lastProgressAt).toBeGreaterThan(0);
    const stopping = member.stop();
    await becomes(false, { partition: 1, phase: 'closing' });
    handling.open();
    await stopping;
    expect(member.status()).toEqual({ ready: false, partitions: [] });
  });

  it("gives the orders example's probes, and metrics that tell a stuck partition from an idle one", async () => {
    const job = await freshJob(2);
    await job.sendKeys(0, 'ab');
    const member = job.start({ handler: hang, stopTimeoutMs: 0 });
    const server = serveStatus(member, 0);
    onTestFinished(() => void server.close());
    await once(server, 'listening');
    const get = (path: string) => fetch(`http://127.0.0.1:${(server.address() as AddressInfo).port}${path}`);
    await member.until(() => expect(member.handled).toHaveLength(1));
    await member.until(() => expect(member.status().ready).toBe(true));
    const metrics = await (await get('/metrics')).text();
    expect(metrics).toContain('keygroups_partition_lag{partition="0"} 2\n');
    expect(metrics).toContain('keygroups_partition_lag{partition="1"} 0\n');
    const alerts = readFileSync(new URL('../../../examples/orders/alerts.yml', import.meta.url), 'utf8');
    for (const name of alerts.match(/keygroups_\w+/g)!)
      expect(metrics).toMatch(new RegExp(`^${name}\\b.* [\\d.]+$`, 'm'));
    expect((await get('/ready')).status).toBe(200);
    await member.stop();
    expect([(await get('/ready')).status, (await get('/live')).status]).toEqual([503, 200]);
  });
});

describe('who may change the state', () => {
  it('is not a query, which leaves no trace of what it opens', async () => {
    const job = await freshJob(1);
    const member = job.start({ handler: (_, backend) => backend.list('cart').push('k', 1) });
    expect(await member.query('k', (backend) => backend.value('cart').get('k'))).toBeUndefined();
    const changes: ((backend: Backend) => unknown)[] = [
      (backend) => backend.value('counts').set('k', 1),
      (backend) => backend.map('fields').clear('k'),
      (backend) => backend.timers('timers').set('k', 1),
      (backend) => backend.drop('cart'),
      (backend) => backend.close(),
    ];
    for (const change of changes) await expect(member.query('k', change)).rejects.toThrow(coded('INVALID'));
    await job.sendKeys(0, 'k');
    await member.until(() => expect(member.handled).toHaveLength(1));
    await member.stop();
    expect(await job.start().query('k', (backend) => backend.states())).toEqual([
      { name: 'cart', kind: 'list' },
    ]);
  });

  it('is not prefetch, nor a handler that has returned', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'a');
    const write = (backend: Backend) => backend.value('counts').set('stray', 1);
    await expect(job.start({ prefetch: (_, backend) => write(backend) }).done).rejects.toThrow(
      coded('HANDLER', /prefetch failed.*can be changed only/),
    );
    const member = job.start();
    await member.until(() => expect(member.handled).toHaveLength(1));
    expect(() => write(member.backends.get(0)![0]!)).toThrow(coded('INVALID'));
    await member.stop();
    expect((await job.stored(0)).counts).toEqual({ a: 1 });
  });

  it('is onOpen, before any message or query, and not half of it', async () => {
    const job = await freshJob(1);
    await job.sendKeys(0, 'a');
    const onOpen = async (backend: Backend) => {
      await sleep(20);
      backend.value<number>('counts').update('a', (count = 0) => count + 10);
    };
    await expect(
      job.start({ onOpen: (backend) => onOpen(backend).then(() => JSON.parse('{')) }).done,
    ).rejects.toThrow(coded('HANDLER', /onOpen failed/));
    const first = job.start({
      onOpen,
      handler: (_, backend) => backend.value<number>('counts').update('a', (count) => 2 * count!),
    });
    expect(await first.query('a', (backend) => backend.value('counts').get('a'))).toBeGreaterThanOrEqual(10);
    await first.until(() => expect(first.handled).toHaveLength(1));
    await first.stop();
    const idle = job.start({ onOpen });
    await idle.until(() => expect(idle.status().ready).toBe(true));
    await idle.stop();
    expect((await job.stored(0)).counts).toEqual({ a: 30 });
  });
});
