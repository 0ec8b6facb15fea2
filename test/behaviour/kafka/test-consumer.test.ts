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
    { topic: 'in', handler() {}, checkpointIntervalMs: 0 },
    { topic: 'in', handler() {}, ontick() {} },
  ])
    await expect(testConsumer(options as never)).rejects.toThrow(coded('INVALID'));
});

it('has only the outputTopics, if they are given', async () => {
  const job = await started({
    topic: 'in',
    outputTopics: ['results'],
    handler: ({ value }, _, { emit }) => emit({ topic: 'resluts', value }),
  });
  await expect(job.send({ value: 'x' })).rejects.toThrow(coded('HANDLER', /no topic resluts/));
  await job.restart({ outputTopics: ['resluts'] });
  expect(await job.output('resluts')).toHaveLength(1);
});

it('replays after a crash what its last checkpoint lacks, with exact state and output', async () => {
  const calls: string[] = [];
  const job = await started({
    topic: 'in',
    startFrom: 'latest',
    handler({ value }, backend, { emit }) {
      calls.push(String(value));
      emit({
        topic: 'out',
        value: String(backend.value<number>('count').update('k', (count = 0) => count + 1)),
      });
    },
  });
  await job.send({ value: 'a' });
  await job.crash();
  await job.restart();
  await job.send({ value: 'b' });
  await job.crash();
  expect(calls).toEqual(['a', 'a', 'b', 'b']);
  expect((await job.output()).map(({ value }) => String(value))).toEqual(['1', '2']);
});
