// What a checkpoint holds beside state: offsets, meta and operators.
import { expect, it } from 'vitest';
import {
  type Backend,
  type BackendOptions,
  type Checkpoint,
  rangeOf,
  readCheckpoint,
  subtaskOf,
} from 'keygroups';
import { contentsOf, failure, Rig, set } from '../../support/rig.js';

async function twoBackends(rig: Rig, options: Partial<BackendOptions> = {}): Promise<[Backend, Backend]> {
  return [
    await rig.backend({ ...options, range: rangeOf(0, 2) }),
    await rig.backend({ ...options, range: rangeOf(1, 2) }),
  ];
}

it('commits the state, offsets and meta as they were at the call', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const options = { offsets: { s: '9223372036854775808' }, meta: { watermark: 1 } };
  set(backend, { a: 'before' });
  const commit = job.checkpoint([backend], options);
  set(backend, { a: 'after', b: 'after' });
  options.offsets.s = '0';
  options.meta.watermark = 2;
  await commit;
  expect(await readCheckpoint(rig.raw)).toMatchObject({
    offsets: { s: '9223372036854775808' },
    handles: [{ meta: { watermark: 1 } }],
  });
  expect(await rig.restore()).toEqual({ a: 'before' });
});

it('keeps the offset of an idle source over checkpoints, a rescale and a fork', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  await job.checkpoint([backend], { offsets: { idle: '7', busy: '1' } });
  await job.checkpoint([backend], { offsets: { busy: '2' } });
  expect((await job.checkpoint(await twoBackends(rig), { offsets: { busy: '3' } })).offsets).toEqual({
    idle: '7',
    busy: '3',
  });
  const fork = new Rig();
  const forked = await (
    await fork.job()
  ).checkpoint([await fork.backend({ fromStore: rig.raw })], { offsets: { busy: '4' } });
  expect(forked.offsets).toEqual({ idle: '7', busy: '4' });
});

it('takes each offset from the backend that was given it last, and meta from its own', async () => {
  const rig = new Rig();
  const job = await rig.job();
  const [left, right] = await twoBackends(rig);
  const commit = async (forLeft: object, forRight: object): Promise<Checkpoint> => {
    const checkpointId = job.nextCheckpointId();
    return job.commit([
      await right.snapshot({ checkpointId, ...forRight }),
      await left.snapshot({ checkpointId, ...forLeft }),
    ]);
  };
  const first = await commit(
    { offsets: { moved: '9' }, meta: 'left' },
    { offsets: { own: '1' }, meta: null },
  );
  expect(first.handles.map(({ meta }) => meta)).toEqual(['left', null]);
  await commit({}, { offsets: { moved: '5' } });
  const last = await commit({}, {});
  expect(last.offsets).toEqual({ moved: '5', own: '1' });
  expect(last.handles.map(({ meta }) => meta)).toEqual([undefined, undefined]);
});

it("stores each source's offset once, however many backends report it", async () => {
  const rig = new Rig();
  const job = await rig.job();
  const sourcesOf = (subtask: number): Record<string, string> =>
    Object.fromEntries(Array.from({ length: 100 }, (_, n) => [`source-${subtask}-${n}`, `${n}`]));
  const all = { ...sourcesOf(0), ...sourcesOf(1), ...sourcesOf(2), ...sourcesOf(3) };
  // Each reports its own sources; then, after a restore, none; then each reports all.
  for (const offsetsOf of [sourcesOf, () => ({}), () => all]) {
    const backends = await Promise.all([0, 1, 2, 3].map((n) => rig.backend({ range: rangeOf(n, 4) })));
    const checkpointId = job.nextCheckpointId();
    const handles = await Promise.all(
      backends.map((backend, n) => backend.snapshot({ checkpointId, offsets: offsetsOf(n) })),
    );
    const checkpoint = await job.commit(handles);
    expect(checkpoint.offsets).toEqual(all);
    expect(JSON.stringify((await readCheckpoint(rig.raw))!.handles).match(/source-/g)).toHaveLength(400);
    expect(await job.commit(handles)).toEqual(checkpoint);
    expect(await job.commit(checkpoint.handles)).toEqual(checkpoint);
    await Promise.all(backends.map((backend) => backend.close()));
  }
});

it('goes back to the offsets of an older checkpoint with its state', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  set(backend, { a: '1' });
  const older = await job.checkpoint([backend], { offsets: { s: '1' } });
  set(backend, { a: '2' });
  await job.checkpoint([backend], { offsets: { s: '2', added: '2' } });
  const rewound = await job.checkpoint([
    await rig.backend({ from: await readCheckpoint(rig.raw, older.id) }),
  ]);
  expect(rewound.offsets).toEqual({ s: '1' });
  expect(await rig.restore()).toEqual({ a: '1' });
});

it('stores a source of any name', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const entries = [
    ['', '0'],
    ['__proto__', '1'],
    ['é\n"\ud800', '2'],
  ];
  await job.checkpoint([backend], { offsets: Object.fromEntries(entries) as Record<string, string> });
  expect(Object.entries((await job.checkpoint([await rig.backend()])).offsets)).toEqual(entries);
});

it.each<object>([
  { offsets: { s: 1 } },
  { offsets: new Map() },
  { meta: NaN },
  { meta: new Date(0) },
  { meta: 'x'.repeat(2 ** 20) },
])('refuses offsets or meta that it cannot store exactly (%#)', async (options) => {
  const { job, backend } = await new Rig().start();
  await expect(job.checkpoint([backend], options)).rejects.toMatchObject(failure('INVALID'));
});

it('keeps operators apart, starts a new one empty and drops one that is left out', async () => {
  const rig = new Rig();
  const job = await rig.job({ operators: ['count', 'join'] });
  const [count, joins] = [
    await rig.backend({ operator: 'count' }),
    await twoBackends(rig, { operator: 'join' }),
  ];
  set(count, { a: 'count' });
  set(joins[subtaskOf('a', 2)]!, { a: 'join' });
  await job.checkpoint([...joins, count]);
  expect(await rig.restore(undefined, { operator: 'count' })).toEqual({ a: 'count' });
  expect(await rig.restore(undefined, { operator: 'join' })).toEqual({ a: 'join' });
  await expect(rig.backend({ operator: 'typo' })).rejects.toMatchObject(failure('INVALID', '"typo"'));

  const next = await rig.job({ operators: ['count', 'new'], onOperatorRemoved: 'drop' });
  const added = await rig.backend({ operator: 'new' });
  expect(contentsOf(added)).toEqual({});
  expect((await next.checkpoint([count, added])).handles.map(({ operator }) => operator)).toEqual([
    'count',
    'new',
  ]);
});
