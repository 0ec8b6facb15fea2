import { testConsumer, type TestConsumerOptions } from 'keygroups/kafka';
import { expect, it, onTestFinished } from 'vitest';
import { coded } from '../../support/coded.js';

async function started(options: TestConsumerOptions) {
  const job = await testConsumer(options);
  onTestFinished(() => job.close());
  return job;
}

it('sends, ticks, restarts, and reads output and state', async () => {
  const job = await started({
    topics: ['a', 'b'],
    partitions: 2,
    handler({ topic, key, value }, backend) {
      backend.list<string>('seen').push(String(key), `${topic}:${String(value)}`);
    },
    onTick(backend, { emit, caughtUp, streamTime }) {
      const seen = backend.list<string, string>('seen');
      for (const key of seen.keys())
        emit({ topic: 'out', key, value: [...seen.values(key), caughtUp, streamTime].join() });
    },
  });
  await job.send(
    { topic: 'a', key: 'k', value: '2', timestamp: 2 },
    { topic: 'b', key: 'k', value: '1', timestamp: 1 },
  );
  expect(await job.output()).toEqual([]);
  await job.restart();
  await job.tick();
  expect((await job.output('out')).map(({ value }) => String(value))).toEqual(['b:1,a:2,true,2']);

  await job.restart({ handler: ({ key }, backend) => backend.list('seen').push(String(key), 'new') });
  await job.send({ topic: 'a', key: 'k', value: null });
  expect(await job.query('k', (backend) => [...backend.list('seen').values('k')])).toEqual([
    'b:1',
    'a:2',
    'new',
  ]);
  expect(await job.output()).toHaveLength(1);
  await expect(job.send({ value: '' })).rejects.toThrow(coded('INVALID', /topic/));
  await job.close();
  await expect(job.tick()).rejects.toThrow(coded('CLOSED'));
});

it("rejects with a handler's failure, and replays the message to the fixed handler", async () => {
  const job = await started({ topic: 'in', handler: () => JSON.parse('{') });
  await expect(job.send({ value: 'x' })).rejects.toThrow(coded('HANDLER'));
  await job.restart({ handler: ({ value }, _, { emit }) => emit({ topic: 'out', value }) });
  expect(await job.output()).toEqual([{ topic: 'out', key: null, value: Buffer.from('x'), headers: {} }]);
});

it('is INVALID for bad options', async () => {
  for (const options of [
    undefined,
    { topic: 'in' },
    { handler() {} },
    { topic: 'in', handler() {}, partitions: 0 },
  ])
    await expect(testConsumer(options as never)).rejects.toThrow(coded('INVALID'));
});
