import { readdirSync } from 'node:fs';
import { directoryStore } from 'keygroups';
import { type ConsumerOptions, runConsumer } from 'keygroups/kafka';
import { expect, it } from 'vitest';
import { tempDir } from '../../support/temp-dir.js';

function unreachable(): ConsumerOptions {
  const client = { connect: () => Promise.reject(new Error('no route')) };
  return { client, group: 'g', topic: 't', store: tempDir(), dir: tempDir(), handler() {} };
}

it.each<[string, unknown]>([
  ['client', { consumer() {} }],
  ['group', ''],
  ['topic', '..'],
  ['topic', 'a/b'],
  ['store', directoryStore('unused')],
  ['store', 'ftp://host/path'],
  ['dir', undefined],
  ['dir', 's3://bucket/state'],
  ['handler', undefined],
  ['prefetch', true],
  ['signal', new AbortController()],
  ['checkpointIntervalMs', 0],
  ['checkpointIntervalMs', 2 ** 31],
  ['memoryBytes', 1000],
  ['shards', 0],
  ['retain', 1.5],
  ['retain', 5000],
  ['now', 5],
  ['topics', ['t']],
  ['outputTopics', 'out'],
  ['outputTopics', ['a/b']],
  ['onTick', 1],
  ['lazy', 'yes'],
  ['tickIntervalMs', 0],
  ['stopTimeoutMs', -1],
  ['advertise', ''],
  ['partitioner', 'murmur'],
  ['changelog', { topic: 'a/b' }],
  ['standby', true],
  ['standby', [-1]],
  ['keepLocalMs', -1],
  ['outageTimeoutMs', '1'],
  ['onOffsetOutOfRange', 'skip'],
  ['onPartitionCountChange', true],
  ['onGroupChange', 'ignore'],
  ['onPartitionerMismatch', 'ignore'],
  ['onOpen', 1],
  ['onError', 'retry'],
  ['onError', null],
  ['onError', { deadLetterTopic: 't' }],
  ['onError', { deadLetterTopic: 'a/b' }],
  ['handlerTimeoutMs', 0],
  ['startFrom', 1000],
  ['startFrom', new Date(NaN)],
])('is INVALID for a bad %s (%#), before it touches anything', async (name, value) => {
  const options = unreachable();
  const refusal = { code: 'INVALID', message: expect.stringContaining(name) };
  await expect(runConsumer({ ...options, [name]: value })).rejects.toMatchObject(refusal);
  expect(readdirSync(options.dir)).toEqual([]);
});

it.each([[[]], [['a', 'a']], [['a', 'b/c']], ['a']])('is INVALID for the topics %j', async (topics) => {
  const options = { ...unreachable(), topic: undefined, topics: topics as string[] };
  await expect(runConsumer(options)).rejects.toMatchObject({ code: 'INVALID' });
});

it.each([
  [{ checkpointInterval: 5 }, 'checkpointIntervalMs'],
  [{ onError: { topic: 'dead' } }, 'deadLetterTopic'],
  [{ changelog: { topic: 'log', commitInterval: 5 } }, 'commitIntervalMs'],
])('names the nearest field for %j', async (given, nearest) => {
  const refusal = { code: 'INVALID', message: expect.stringContaining(`did you mean "${nearest}"`) };
  await expect(runConsumer({ ...unreachable(), ...(given as object) })).rejects.toMatchObject(refusal);
});

it('resolves at once if it was stopped before it began', async () => {
  await expect(runConsumer({ ...unreachable(), signal: AbortSignal.abort() })).resolves.toBeUndefined();
});

it("types a client's failure, and releases the directory", async () => {
  const options = unreachable();
  for (let run = 0; run < 2; run++)
    await expect(runConsumer(options)).rejects.toMatchObject({ code: 'UNAVAILABLE' });
});
