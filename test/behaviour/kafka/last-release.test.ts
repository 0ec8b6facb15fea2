// test/fixtures/kafka-1/generate.js says what the job had done when it was killed.
import { cpSync, readFileSync } from 'node:fs';
import { expect, it } from 'vitest';
import { memoryClient, MemoryCluster } from '../../../src/kafka/client/memory.js';
import { coded } from '../../support/coded.js';
import { freshJob } from '../../support/kafka-consumer.js';
import { tempDir } from '../../support/temp-dir.js';

const bytes = (base64: string | null) => (base64 === null ? null : Buffer.from(base64, 'base64'));

async function killedJob(name: string, { withNote = true } = {}) {
  const fixture = `test/fixtures/kafka-1/${name}`;
  const { home, progress, records } = JSON.parse(readFileSync(`${fixture}.json`, 'utf8'));
  const cluster = new MemoryCluster();
  for (const suffix of ['in', 'out', 'log']) cluster.setTopic(`${name}-${suffix}`, 2);
  for (const { key, value, headers, ...at } of records) {
    const entries = headers.map(([header, base64]: [string, string]) => [header, bytes(base64)]);
    cluster.log(at).append({ key: bytes(key), value: bytes(value), headers: Object.fromEntries(entries) });
  }
  if (withNote) await cluster.producer(home.id, home.partition).send([], progress);
  const store = tempDir();
  cpSync(fixture, store, { recursive: true });

  const member = (await freshJob(1, store)).start({
    client: memoryClient(cluster),
    group: name,
    topic: `${name}-in`,
    changelog: name === 'logged' ? { topic: 'logged-log' } : undefined,
    handler({ key, partition }, backend, { emit }) {
      const count = backend.value<number>('counts').update(String(key), (before = 0) => before + 1);
      emit({
        topic: `${name}-out`,
        key,
        value: `${String(key)}${count}`,
        headers: { from: String(partition) },
      });
    },
  });
  const send = (partition: number, key: string) =>
    cluster.log({ topic: `${name}-in`, partition }).append({ key: Buffer.from(key), value: null });
  const output = () =>
    [0, 1]
      .map((partition) => ({ topic: `${name}-out`, partition, offset: 0n }))
      .flatMap((at) => cluster.log(at).read(at, 100)!.messages)
      .toSorted((a, b) => a.key!.compare(b.key!))
      .map(({ value, headers }) => `${String(value)}/${String(headers.from)}`);
  return { member, send, output };
}

it.each(['plain', 'logged'])(
  'goes on exactly from a %s job that 5703241 left with output unsent',
  async (name) => {
    const { member, send, output } = await killedJob(name);
    expect(output()).toEqual(['x1/1', 'x2/1', 'y1/1']);
    send(0, 'a');
    send(1, 'x');
    await member.until(() => expect(member.handled.toSorted()).toEqual(['0@2', '1@4']));
    await member.stop();
    expect(output()).toEqual(['a1/0', 'a2/0', 'b1/0', 'x1/1', 'x2/1', 'x3/1', 'x4/1', 'y1/1']);
  },
);

it('repeats none of its output if Kafka has forgotten what was sent', async () => {
  const { member, output } = await killedJob('plain', { withNote: false });
  await expect(member.done).rejects.toThrow(coded('INEXACT', /--assume/));
  expect(output().filter((record) => record.endsWith('/1'))).toEqual(['x1/1', 'x2/1', 'y1/1']);
});
