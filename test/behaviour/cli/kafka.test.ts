import { cpSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { s3Store } from 'keygroups';
import type { ConsumerOptions } from 'keygroups/kafka';
import { describe, expect, it } from 'vitest';
import { javaPartition, PARTITIONERS } from '../../../src/kafka/partitioners.js';
import { coded } from '../../support/coded.js';
import { count, freshJob } from '../../support/kafka-consumer.js';
import { freshBucket, hasMinio, minioEnv } from '../../support/minio.js';
import { tempDir } from '../../support/temp-dir.js';
import { clusterTopic } from '../../support/test-cluster.js';
import { expectFailure, json, keygroups, parseLines, threeCheckpoints } from '../../support/cli.js';

const KEYS = 'abcdefghijkl'.split('');
const partitionOf = (key: string): number => javaPartition(Buffer.from(key), 3);

/** `counts` is keyed as the messages are, `upper` is not, and every partition has a `total`. */
const handler: ConsumerOptions['handler'] = (message, backend) => {
  count(message, backend);
  backend.value('upper').set(String(message.key).toUpperCase(), message.partition);
  backend.value('total').set('all', message.partition);
};

async function stoppedJob(options: Partial<ConsumerOptions> = {}) {
  const job = await freshJob(3);
  await job.send(KEYS.map((key) => ({ key })));
  const member = job.start({ handler, ...options });
  await member.until(() => expect(member.handled).toHaveLength(KEYS.length));
  await member.stop();
  return job;
}

describe("a Kafka job's store", () => {
  it('is read partition by partition', async () => {
    const { store, topic } = await stoppedJob();
    writeFileSync(join(store, 'notes-1'), '');
    for (const args of [
      ['list'],
      ['inspect'],
      ['verify'],
      ['plan', '--parallelism', '1'],
      ['gc', '--dry-run'],
    ]) {
      expect(await json([...args, store])).toEqual({
        ok: true,
        partitions: [0, 1, 2].map((partition) => ({
          partition,
          store: `${store}/${topic}-${partition}`,
          result: expect.anything(),
        })),
      });
    }
    expect((await keygroups(['list', store, '--partition', '1'])).stdout).toMatch(
      /^Partition 1: .*\n {2}CHECKPOINT/,
    );
    const { stdout } = await keygroups(['export', store, '--state', 'counts']);
    expect(parseLines(stdout).sort((a, b) => (a.key < b.key ? -1 : 1))).toEqual(
      KEYS.map((key) => ({ state: 'counts', key, value: 1, partition: partitionOf(key) })),
    );
    const repeated = await keygroups(['import', tempDir(), '-'], undefined, stdout + stdout);
    expect(repeated).toMatchObject({ code: 0, stderr: '' });
    const [totals, to] = [(await keygroups(['export', store, '--state', 'total'])).stdout, tempDir()];
    expectFailure(
      await keygroups(['import', to, '-'], undefined, totals),
      2,
      /line 2 .*"all" .*partitions 0 and 1/,
    );
    expectFailure(await keygroups(['list', to]), 1, 'holds no store');
    expectFailure(await keygroups(['import', store, '-'], undefined, stdout), 2, 'partitions of a Kafka job');
    expectFailure(await keygroups(['list', store, '--partition', '3']), 1, 'choose one of 0, 1, 2');
    expectFailure(await keygroups(['inspect', store, '--checkpoint', '1']), 2, 'give --partition');
  });

  it('gives up a key wherever it is', async () => {
    const { store } = await stoppedJob();
    expect(await json(['get', store, 'counts', 'a'])).toMatchObject({
      value: 1,
      partition: partitionOf('a'),
    });
    const moved = KEYS.find((key) => partitionOf(key) !== partitionOf(key.toUpperCase()))!;
    expect((await json(['get', store, 'upper', moved.toUpperCase()])).value).toBe(partitionOf(moved));
    expect((await json(['get', store, 'total', 'all', '--partition', '2'])).value).toBe(2);
    expectFailure(await keygroups(['get', store, 'counts', 'z']), 4, 'any partition');
  });

  it("takes a new key where the job's producers would send it", async () => {
    const job = await freshJob(3);
    const placed = (key: string) => ({ key, partition: PARTITIONERS.librdkafka(Buffer.from(key), 3) });
    await job.send(KEYS.map(placed));
    const member = job.start();
    await member.until(() => expect(member.handled).toHaveLength(KEYS.length));
    await member.stop();
    const { key, partition } = ['x', 'y', 'z']
      .map(placed)
      .find((one) => one.partition !== partitionOf(one.key))!;
    expect(await json(['set', job.store, 'counts', key, '1', '--force'])).toMatchObject({ partition });
  });

  it('is changed in place, and its job goes on with its offsets and guards', async () => {
    const job = await stoppedJob();
    const { store } = job;
    expectFailure(await keygroups(['delete', store, 'total', 'all', '--force']), 2, 'partitions 0, 1, 2');
    expectFailure(
      await keygroups(['set', store, 'upper', 'Z', '1', '--force']),
      2,
      'choose one with --partition',
    );
    await json(['set', store, 'counts', 'a', '10', '--force']);
    await json(['set', store, 'counts', 'z', '20', '--force']);
    await json(['delete', store, 'counts', 'b', '--force']);
    await json(['compact', store, '--force']);

    await expect(job.start({ group: `${job.group}-other` }).done).rejects.toEqual(coded('INVALID'));
    await job.send(['a', 'b', 'c', 'z'].map((key) => ({ key })));
    const member = job.start();
    await member.until(() => expect(member.handled).toHaveLength(4));
    const counts = ['a', 'b', 'c', 'z'].map((key) =>
      member.query(key, (backend) => backend.value('counts').get(key)),
    );
    expect(await Promise.all(counts)).toEqual([11, 1, 2, 21]);
  });

  it('is copied whole, with the pointers that a job of several topics needs', async () => {
    const job = await stoppedJob();
    const other = await clusterTopic(3);
    const both = job.start({ topics: [job.topic, other.topic] });
    await both.until(() => expect(both.open()).toHaveLength(3));
    await both.stop();
    const to = tempDir();
    await json(['copy', job.store, to, '--key-groups', '8']);
    expectFailure(await keygroups(['copy', job.store, to]), 2, 'not an empty store');

    const member = job.start({ store: to, topics: [other.topic] });
    expect(
      await member.query('a', (backend) => [backend.keyGroups, backend.value('counts').get('a')]),
    ).toEqual([8, 1]);
  });

  it('names a damaged or missing partition, and goes on with the others', async () => {
    const job = await stoppedJob();
    const { store, topic } = job;
    rmSync(join(store, `${topic}-1/heads`), { recursive: true });
    const listed = await keygroups(['list', store, '--json']);
    expect(listed).toMatchObject({ code: 3, stderr: expect.stringContaining('Partition 1: ') });
    expect(JSON.parse(listed.stdout).partitions.map(({ result }: any) => result !== null)).toEqual([
      true,
      false,
      true,
    ]);
    const recovered = tempDir();
    await json(['recover', store, recovered]);
    expect((await json(['verify', recovered])).partitions).toHaveLength(3);

    rmSync(join(recovered, `${topic}-2`), { recursive: true });
    for (const command of ['verify', 'export'])
      expect(await keygroups([command, recovered])).toMatchObject({
        code: 3,
        stderr: expect.stringContaining('lacks partition 2'),
      });
  });

  it('leaves a copy that failed for a partition in a form that no job takes for new', async () => {
    const job = await stoppedJob();
    const data = join(job.store, `${job.topic}-1/data`);
    for (const name of readdirSync(data)) rmSync(join(data, name));
    const to = tempDir();
    expect((await keygroups(['copy', job.store, to, '--key-groups', '8'])).code).toBe(3);
    await expect(job.start({ store: to }).done).rejects.toThrow('has not finished filling');
  });

  it.skipIf(!hasMinio)('is found on S3', async () => {
    const bucket = await freshBucket('données 1/clicks');
    await stoppedJob({ store: (name) => s3Store({ ...bucket, prefix: `${bucket.prefix}/${name}` }) });
    const options = { env: minioEnv() };
    const root = `s3://${bucket.bucket}`;
    expect((await json(['copy', bucket.url, root, '--key-groups', '4'], options)).partitions).toHaveLength(3);
    await json(['set', root, 'counts', 'a', '5', '--force'], options);
    expect(await json(['get', root, 'counts', 'a'], options)).toMatchObject({
      value: 5,
      partition: partitionOf('a'),
    });
  });

  it('is told from another job beside it, and from stores that are only named alike', async () => {
    const [first, second] = [await stoppedJob(), await stoppedJob()];
    cpSync(second.store, first.store, { recursive: true });
    expectFailure(await keygroups(['list', first.store]), 2, 'choose one with --topic');
    expect((await json(['list', first.store, '--topic', second.topic])).partitions).toHaveLength(3);

    const backups = tempDir();
    cpSync((await threeCheckpoints()).store, join(backups, 'backup-1'), { recursive: true });
    expectFailure(await keygroups(['gc', backups, '--force']), 1, 'holds no store; did you mean');
  });
});
