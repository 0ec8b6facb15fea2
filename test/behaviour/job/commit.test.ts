import { describe, expect, it } from 'vitest';
import { type BackendOptions, type Handle, type JobOptions, rangeOf, readCheckpoint } from 'keygroups';
import { failing, passThrough } from '../../support/intercepted-store.js';
import { memoryStore } from '../../support/memory-store.js';
import { failure, Rig, set, snapshot } from '../../support/rig.js';

const [low, high] = [rangeOf(0, 2), rangeOf(1, 2)];

describe('an INVALID commit', () => {
  type Take = (options?: Partial<BackendOptions>, barrier?: object) => Promise<Handle>;
  const cases: Record<string, [string, (take: Take) => Promise<unknown>[]]> = {
    'no handles': ['array of handles', () => []],
    'a gap': ['Not a whole checkpoint', (take) => [take({ range: low })]],
    'an overlap': ['Not a whole checkpoint', (take) => [take(), take({ range: high })]],
    'an operator that the job lacks': ['"other"', (take) => [take(), take({ operator: 'other' })]],
    'mixed ids': [
      'one id',
      (take) => [take({ range: low }), take({ range: high }, { checkpointId: 1_000_000_002 })],
    ],
    'an id that was never given out': [
      'never gave out',
      (take) => [take({}, { checkpointId: 1_000_000_009 })],
    ],
    'two values for one offset': [
      'two offsets',
      (take) => [
        take({ range: low }, { offsets: { s: '1' } }),
        take({ range: high }, { offsets: { s: '2' } }),
      ],
    ],
    "another store's handle": ['not uploaded to', (take) => [take({ store: memoryStore() })]],
    'another number of key groups': [
      '256 key groups',
      (take) => [take().then((handle) => ({ ...handle, keyGroups: 256 }))],
    ],
    'part of a handle': [
      'Not a handle',
      (take) => [take().then(({ checkpointId, operator, range }) => ({ checkpointId, operator, range }))],
    ],
    'something else': ['Not a handle', () => [Promise.resolve(null)]],
  };

  it.each(Object.entries(cases))('is %s, and writes nothing', async (_, [naming, handlesOf]) => {
    const rig = new Rig();
    const job = await rig.job();
    const checkpointId = job.nextCheckpointId();
    job.nextCheckpointId();
    const take: Take = async (options, barrier) =>
      (await rig.backend(options)).snapshot({ checkpointId, ...barrier });
    const handles = (await Promise.all(handlesOf(take))) as Handle[];
    await expect(job.commit(handles)).rejects.toMatchObject(failure('INVALID', naming));
    expect(await rig.names('checkpoints')).toEqual([]);
    expect((await job.commit([await take()])).id).toBe(checkpointId);
  });

  it('is a missing operator', async () => {
    const { job, backend } = await new Rig().start({ operators: ['default', 'join'] });
    await expect(job.commit([await snapshot(job, backend)])).rejects.toMatchObject(
      failure('INVALID', '"join" is missing'),
    );
    await expect(job.checkpoint([backend])).rejects.toMatchObject(failure('INVALID', '"join" is missing'));
  });

  it('is one name with two kinds', async () => {
    const rig = new Rig();
    const job = await rig.job();
    const backends = [await rig.backend({ range: low }), await rig.backend({ range: high })];
    backends[0]!.value('name');
    backends[1]!.list('name');
    await expect(job.checkpoint(backends)).rejects.toMatchObject(failure('INVALID', '"name"'));
  });
});

describe('a retried commit', () => {
  it.each([
    [/^create checkpoints/, 'before'],
    [/^create checkpoints/, 'after'],
    [/^create heads/, 'before'],
    [/^create heads/, 'after'],
    [/^get epochs/, 'before'],
  ] as const)('succeeds once, when %s failed %s it took effect', async (call, when) => {
    const rig = new Rig();
    const { job, backend } = await rig.start();
    const contents = set(backend, { a: '1' });
    const handle = await snapshot(job, backend);
    rig.store.intercept = failing(call, when);
    await expect(job.commit([handle])).rejects.toMatchObject(failure('UNAVAILABLE'));
    rig.store.intercept = passThrough;
    const checkpoint = await job.commit([JSON.parse(JSON.stringify(handle)) as Handle]);
    expect(await job.commit([structuredClone(handle)])).toEqual(checkpoint);
    expect(await readCheckpoint(rig.raw)).toEqual(checkpoint);
    expect(await rig.retained()).toEqual([checkpoint.id]);
    expect(await rig.restore()).toEqual(contents);
  });

  it('finds its checkpoint after later ones, and from the next job', async () => {
    const rig = new Rig();
    const { job, backend } = await rig.start();
    const checkpoint = await job.checkpoint([backend]);
    await job.checkpoint([backend]);
    expect(await job.commit(checkpoint.handles)).toEqual(checkpoint);
    expect(await (await rig.job()).commit(checkpoint.handles)).toEqual(checkpoint);
  });
});

describe('a SUPERSEDED commit', () => {
  it.each(['succeeded', 'may have landed'])('is one below a commit that %s', async (outcome) => {
    const rig = new Rig();
    const { job, backend } = await rig.start();
    const [earlier, later] = [await snapshot(job, backend), await snapshot(job, backend)];
    if (outcome !== 'succeeded') rig.store.intercept = failing(/^create heads/, 'after');
    await job.commit([later]).catch(() => {});
    rig.store.intercept = passThrough;
    await expect(job.commit([earlier])).rejects.toMatchObject(failure('SUPERSEDED'));
    expect(await rig.retained()).toEqual([later.checkpointId]);
  });

  it('is other handles under an id that was used', async () => {
    const { job, backend } = await new Rig().start();
    const { id } = await job.checkpoint([backend]);
    set(backend, { a: '1' });
    await expect(job.commit([await backend.snapshot({ checkpointId: id })])).rejects.toMatchObject(
      failure('SUPERSEDED'),
    );
  });

  it("is an earlier job's handles", async () => {
    const rig = new Rig();
    const { job, backend } = await rig.start();
    const handle = await snapshot(job, backend);
    await expect((await rig.job()).commit([handle])).rejects.toMatchObject(failure('SUPERSEDED'));
  });
});

it('finishes a commit in progress on close, and is CLOSED afterwards', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const commit = job.checkpoint([backend]);
  await job.close();
  expect(await rig.retained()).toHaveLength(1);
  const { handles } = await commit;
  for (const call of [job.latest(), job.commit(handles), job.checkpoint([backend]), job.collect()]) {
    await expect(call).rejects.toMatchObject(failure('CLOSED'));
  }
  expect(() => job.nextCheckpointId()).toThrow(expect.objectContaining({ code: 'CLOSED' }));
});

it.each<Partial<JobOptions>>([
  { retain: 0 },
  { retain: 1001 },
  { keyGroups: 0 },
  { operators: [] },
  { operators: ['a', 'a'] },
  { operators: [''] },
])('refuses to open with %o', async (options) => {
  const rig = new Rig();
  await expect(rig.job(options)).rejects.toMatchObject(failure('INVALID'));
  expect(rig.store.calls).toEqual([]);
});
