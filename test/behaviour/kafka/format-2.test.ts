// test/fixtures/kafka-2/generate.js says what the job had done when it failed.
import { cpSync, readFileSync } from 'node:fs';
import { expect, it } from 'vitest';
import { memoryClient } from '../../../src/kafka/client/memory.js';
import { GroupCluster } from '../../support/memory-group.js';
import { count, freshJob, patchedClient } from '../../support/kafka-consumer.js';
import { tempDir } from '../../support/temp-dir.js';

type Stored = Record<'key' | 'value' | 'kg', string | null>;
const bytes = (base64: string | null) => (base64 === null ? null : Buffer.from(base64, 'base64'));

it('goes on from the commits that follow a stored snapshot', async () => {
  const topics: Record<string, { id: string; records: (Stored | null)[] }> = JSON.parse(
    readFileSync('test/fixtures/kafka-2/topics.json', 'utf8'),
  );
  const cluster = new GroupCluster();
  for (const [topic, { records }] of Object.entries(topics)) {
    cluster.setTopic(topic, 1);
    for (const one of records) {
      const record = one && { key: bytes(one.key), value: bytes(one.value), headers: { kg: bytes(one.kg) } };
      const log = cluster.log({ topic, partition: 0 });
      if (record) log.append(record);
      else log.appendMarker();
    }
  }
  const store = tempDir();
  cpSync('test/fixtures/kafka-2/store', store, { recursive: true });

  const member = (await freshJob(1, store)).start({
    client: patchedClient(() => ({ topicId: async ({ topic }) => topics[topic]!.id }), memoryClient(cluster)),
    group: 'commits',
    topic: 'commits-in',
    changelog: { topic: 'commits-log' },
    handler: count,
  });
  await member.until(() => expect(member.handled).toEqual(['0@4']));
  const state = await member.query('a', (backend) => ({
    counts: Object.fromEntries(backend.value<number, string>('counts').entries()),
    text: backend.value('texts').get('long'),
  }));
  expect(state).toEqual({ counts: { a: 2, c: 1, '!': 1 }, text: 'x'.repeat(5000) });
});
