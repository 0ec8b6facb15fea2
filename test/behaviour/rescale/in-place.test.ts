import { describe, expect, it } from 'vitest';
import {
  assign,
  assignmentOf,
  type Checkpoint,
  fileChangelog,
  keyGroupOf,
  rangeOf,
  rangesOf,
  readCheckpoint,
} from 'keygroups';
import { failing, hold, passThrough } from '../../support/intercepted-store.js';
import { countRocksDB, interceptRocksDB } from '../../support/intercepted-calls.js';
import { bytesUnder, contentsOf, failure, Rig, rows, set } from '../../support/rig.js';
import { even, Fleet, keyIn, KEYS, owns } from './support.js';

const refused = (code: Parameters<typeof failure>[0], naming = '') =>
  expect.objectContaining(failure(code, naming));

const variants: [string, (rig: Rig) => object, { light?: boolean }][] = [
  ['eagerly', () => ({}), {}],
  ['lazily', (rig) => ({ lazy: true, store: rig.raw }), {}],
  ['by merging', () => ({ strategy: 'merge' }), {}],
  [
    'with a changelog',
    (rig) => ({ changelog: fileChangelog(rig.dir(), { partitions: 3 }) }),
    { light: true },
  ],
];

describe.each(variants)('backends that restore %s', (_, options, barrier) => {
  it('scale out and in while kept key groups are written, and restore afterwards', async () => {
    const fleet = await Fleet.of(even(2), options);
    let round = 0;
    for (const [step, parallelism] of [3, 2, 1, 3].entries()) {
      fleet.change(round++);
      await fleet.running.checkpoint(fleet.backends, barrier);
      if (step % 2 === 1)
        await Promise.all(
          fleet.backends.map((backend, at) => backend.prepare({ range: even(parallelism)[at]! })),
        );
      fleet.change(round++);
      const moving = fleet.rescale(even(parallelism), barrier);
      fleet.change(round++);
      await moving;
      expect(fleet.backends.map(({ ranges }) => ranges)).toEqual(
        even(parallelism).map((range) => [range].flat()),
      );
      fleet.expectRight();
    }
    for (let last = 0; last < 2; last++) {
      fleet.change(round++);
      await fleet.running.checkpoint(fleet.backends, barrier);
    }
    await fleet.open(even(2), { cleanStart: true });
    fleet.expectRight();
  });

  it('follow an assignment with gaps, through maintenance and a restart', async () => {
    let assignment = assign({ parallelism: 3 });
    const ranges = () => [0, 1, 2, 3].map((subtask) => rangesOf(subtask, assignment));
    const fleet = await Fleet.of(ranges(), options);
    const scattered = assignment.map((_, group) => (group % 10 < 2 ? 3 : assignment[group]!));
    for (const [round, next] of [
      scattered,
      assign({ parallelism: 2, from: scattered }),
      scattered,
    ].entries()) {
      fleet.change(round);
      assignment = next;
      await fleet.rescale(ranges(), barrier);
      if (round === 1) await Promise.all(fleet.backends.map((backend) => backend.idle()));
      fleet.expectRight();
    }
    for (const round of [3, 4]) {
      fleet.change(round);
      await fleet.running.checkpoint(fleet.backends, barrier);
    }
    expect(assignmentOf((await readCheckpoint(fleet.raw))!)).toEqual(scattered);
    await fleet.open(ranges());
    fleet.expectRight();
  });
});

describe('a rescale', () => {
  it('stops lost key groups at the call, and serves gained ones only at the end', async () => {
    const fleet = await Fleet.of(even(2));
    fleet.change(1);
    const [, backend] = fleet.backends;
    const [counts, timers] = [backend!.value('count'), backend!.timers('timers')];
    const [lost, kept, gained] = [keyIn(100, 128), keyIn(64, 86), keyIn(43, 64)];
    backend!.list('long').pushAll(lost, Array(500).fill(1));
    const [all, list] = [counts.entries(), backend!.list('long').values(lost)];
    const moving = fleet.rescale(even(3));

    for (const key of [lost, gained]) expect(() => counts.get(key)).toThrow(refused('INVALID', 'outside'));
    expect(counts.get(kept)).toBe(1);
    const keptKeys = KEYS.filter((key) => owns(backend!, key)).sort();
    expect([...counts.entries()].map(([key]) => String(key)).sort()).toEqual(keptKeys);
    expect([...timers.due(1)].map(({ key }) => String(key)).sort()).toEqual(keptKeys);
    expect(() => backend!.drop('count')).toThrow(refused('BUSY'));
    await expect(backend!.snapshot({ checkpointId: 99 })).rejects.toMatchObject(failure('BUSY'));
    await expect(
      backend!.rescale({ range: [], from: Promise.reject(new Error('unheard')) }),
    ).rejects.toMatchObject(failure('BUSY'));

    await moving;
    expect(counts.get(gained)).toBe(1);
    expect([...timers.due(1)].every(({ key }) => keyGroupOf(key) < 64)).toBe(true);
    expect([...all].map(([key]) => String(key)).sort()).toEqual(keptKeys);
    expect(() => [...list]).toThrow(refused('INVALID', 'outside'));
  });

  it('downloads only what is new once it is prepared, whatever checkpoints and rebuilds came between', async () => {
    const fleet = await Fleet.of(even(1, 2), () => ({ memoryBytes: 2 ** 18 }));
    const [old, fresh] = fleet.backends;
    set(old!, rows(3000));
    await old!.compact();
    await fleet.running.checkpoint(fleet.backends);
    await fresh!.prepare({ range: rangeOf(1, 2) });
    for (let again = 0; again < 3; again++) await fleet.running.checkpoint(fleet.backends);
    await fresh!.compact();
    const contents = { ...rows(3000), ...set(old!, rows(20, 1)) };
    const [, report] = await fleet.rescale(even(2, 2));
    expect(report!.bytesDownloaded).toBeLessThan(0.05 * report!.plan.bytes);
    expect(contentsOf(...fleet.backends)).toEqual(contents);
  });

  it('opens no database once it is prepared, and has every kind of write that was made since', async () => {
    const fleet = await Fleet.of(even(1, 2), () => ({ memoryBytes: 2 ** 26, shards: 3 }));
    const [old, fresh] = fleet.backends;
    const key = keyIn(70, 80);
    old!.list('long').pushAll(key, Array(9000).fill('cleared'));
    for (const round of [1, 2]) {
      fleet.change(round);
      await fleet.running.checkpoint(fleet.backends);
      await fresh!.prepare({ range: rangeOf(1, 2) });
    }
    fleet.change(3);
    old!.list('long').clear(key);
    old!.list('long').push(key, 'kept');
    const opens = countRocksDB('db_open');
    await fleet.rescale(even(2, 2));
    expect(opens.calls).toBe(0);
    for (const restart of [false, true]) {
      if (restart) await fleet.running.checkpoint(fleet.backends).then(() => fleet.open(even(1, 1)));
      fleet.expectRight();
      expect([...fleet.ownerOf(key)!.list('long').values(key)]).toEqual(['kept']);
    }
  });

  it('opens a prepared shard anew if its owner has rewritten it since', async () => {
    const fleet = await Fleet.of(even(1, 2));
    fleet.change(1);
    await fleet.running.checkpoint(fleet.backends);
    await fleet.backends[1]!.prepare({ range: rangeOf(1, 2) });
    fleet.change(2);
    await fleet.backends[0]!.compact();
    fleet.change(3);
    await fleet.rescale(even(2, 2));
    fleet.expectRight();
  });

  it('refuses to lose a key group that was written after the barrier', async () => {
    const fleet = await Fleet.of(even(1, 1));
    const [backend] = fleet.backends;
    const writes = [
      () => backend!.value('v').set(keyIn(100), 1),
      () => backend!.value('v').delete(keyIn(100)),
      () => backend!.drop('count'),
    ];
    for (const write of writes) {
      fleet.change(writes.indexOf(write));
      const from = await fleet.running.checkpoint([backend!]);
      write();
      await fleet.running.checkpoint([backend!]);
      await expect(backend!.rescale({ range: rangeOf(0, 2), from })).rejects.toMatchObject(
        failure('INVALID', 'lacks'),
      );
      expect(backend!.range).toEqual(rangeOf(0, 1));
    }
    const from = await fleet.running.checkpoint([backend!]);
    backend!.value('v').set(keyIn(0), 'in a group that stays');
    await backend!.rescale({ range: rangeOf(0, 2), from });
  });

  it('refuses to lose writes that are only in a snapshot that was never committed', async () => {
    const fleet = await Fleet.of(even(1, 1));
    const from = await fleet.running.checkpoint(fleet.backends);
    await fleet.open(even(1, 1));
    const [backend] = fleet.backends;
    fleet.change(1);
    await backend!.snapshot({ checkpointId: fleet.running.nextCheckpointId() });
    await expect(backend!.rescale({ range: [], from })).rejects.toMatchObject(failure('INVALID', 'lacks'));
  });

  it('refuses to lose writes that were made between two barriers whose ids fall', async () => {
    const fleet = await Fleet.of(even(1, 1));
    const [backend] = fleet.backends;
    const checkpointId = fleet.running.nextCheckpointId();
    const from = await fleet.running.checkpoint(fleet.backends);
    fleet.change(1);
    await backend!.snapshot({ checkpointId });
    await expect(backend!.rescale({ range: [], from })).rejects.toMatchObject(failure('INVALID', 'lacks'));
  });

  it('does not take the sweep for a write, and sweeps what it gains', async () => {
    let time = 0;
    const fleet = await Fleet.of(even(1, 2), () => ({ now: () => time }));
    const [old, fresh] = fleet.backends;
    for (const key of KEYS) old!.value('v', { ttlMs: 10 }).set(key, 1);
    const from = await fleet.running.checkpoint(fleet.backends);
    time = 20;
    await old!.compact();
    await Promise.all([old!.rescale({ range: [], from }), fresh!.rescale({ range: rangeOf(0, 1), from })]);
    await fresh!.compact();
    expect(fleet.backends.map((backend) => backend.stats().keysExpired)).toEqual([KEYS.length, KEYS.length]);
  });

  it('is not committed if it gained from an older checkpoint than the last owner had', async () => {
    const fleet = await Fleet.of(even(1, 2));
    const [old, fresh] = fleet.backends;
    fleet.change(1);
    const stale = await fleet.running.checkpoint(fleet.backends);
    fleet.change(2);
    const from = await fleet.running.checkpoint(fleet.backends);
    await old!.rescale({ range: rangeOf(0, 2), from });
    await fresh!.rescale({ range: rangeOf(1, 2), from: stale });
    for (const job of [() => fleet.running, () => fleet.job()])
      await expect((await job()).checkpoint(fleet.backends)).rejects.toMatchObject(
        failure('INVALID', `checkpoint ${from.id}`),
      );
    expect((await fleet.names('checkpoints')).at(-1)).toContain(String(from.id));
    await fleet.open(even(2));
    fleet.expectRight();
  });

  it.each(['from', 'store', 'signal', 'kind'])(
    'leaves the backend as it was when its %s fails it',
    async (cause) => {
      const fleet = await Fleet.of(even(2, 2));
      const [backend, other] = fleet.backends;
      fleet.change(1);
      other!.value('v').set(keyIn(100), 1);
      const from = await fleet.running.checkpoint(fleet.backends);
      const [reason, controller] = [new RangeError('no'), new AbortController()];
      if (cause === 'store') fleet.store.intercept = failing((call) => call.startsWith('get data'));
      if (cause === 'signal')
        void hold(fleet.store, /^get data/).reached.then(() => controller.abort(reason));
      if (cause === 'kind') backend!.list('v');
      const swap = { range: rangeOf(1, 2), from };
      const moving = backend!.rescale({
        ...swap,
        signal: controller.signal,
        ...(cause === 'from' && { from: Promise.reject<Checkpoint>(reason) }),
      });
      await expect(moving).rejects.toEqual(
        { store: refused('UNAVAILABLE'), kind: refused('INVALID', 'list state') }[cause] ?? reason,
      );

      fleet.store.intercept = passThrough;
      backend!.drop('v');
      expect(backend!.ranges).toEqual([rangeOf(0, 2)]);
      fleet.expectRight();
      await Promise.all([backend!.rescale(swap), other!.rescale({ range: rangeOf(0, 2), from })]);
      fleet.expectRight();
    },
  );

  it('ends with the backend', async () => {
    const fleet = await Fleet.of(even(1, 2));
    const moving = fleet.backends[1]!.rescale({ range: rangeOf(0, 2), from: new Promise(() => {}) });
    await Promise.all([fleet.backends[1]!.close(), expect(moving).rejects.toMatchObject(failure('CLOSED'))]);
  });

  it('refuses a checkpoint of another store', async () => {
    const [fleet, other] = [await Fleet.of(even(1, 1)), await Fleet.of(even(1, 1))];
    const from = await other.running.checkpoint(other.backends);
    await expect(fleet.backends[0]!.rescale({ range: [], from })).rejects.toMatchObject(
      failure('INVALID', 'is not from'),
    );
  });

  it('keeps the offsets that were given to a subtask that leaves, or that owns nothing', async () => {
    const fleet = await Fleet.of(even(2));
    const checkpointId = fleet.running.nextCheckpointId();
    const handles = fleet.backends.map((backend, at) =>
      backend.snapshot({ checkpointId, offsets: { [at]: '7' } }),
    );
    const from = await fleet.running.commit(await Promise.all(handles));
    expect(from.handles).toHaveLength(2);
    await fleet.backends[0]!.rescale({ range: rangeOf(0, 1), from });
    expect((await fleet.running.checkpoint([fleet.backends[0]!])).offsets).toEqual({
      0: '7',
      1: '7',
      2: '7',
    });
  });

  it('takes a snapshot next where a light checkpoint is asked for, and light ones after it', async () => {
    const fleet = await Fleet.of(even(2), (rig) => ({ changelog: fileChangelog(rig.dir()) }));
    await fleet.rescale(even(3));
    const light = () => fleet.running.checkpoint(fleet.backends, { light: true });
    const first = await light();
    expect([first.snapshotId, (await light()).snapshotId]).toEqual([undefined, first.id]);
  });

  it('gives back the disk of lost key groups, and stays within memoryBytes after gaining', async () => {
    const cacheSizes = new Map<unknown, number>();
    const memoryBytes = 2 ** 24;
    const rig = new Rig();
    const [job, dir] = [await rig.job(), rig.dir()];
    const other = await rig.backend({ range: [] });
    interceptRocksDB(
      'db_open',
      (real, db, options, done) => (cacheSizes.set(db, options.cacheSize), real(db, options, done)),
    );
    interceptRocksDB('db_close', (real, db, done) => (cacheSizes.delete(db), real(db, done)));
    const backend = await rig.backend({ dir, memoryBytes, shards: 2 });
    const contents = set(backend, rows(6000));
    await backend.compact();
    const move = async (mine: object[], others: object[]): Promise<number> => {
      const from = job.checkpoint([backend, other]);
      await Promise.all([
        backend.rescale({ range: mine as [], from }),
        other.rescale({ range: others as [], from }),
      ]);
      await backend.idle();
      await job.checkpoint([backend, other]);
      await backend.idle();
      return bytesUnder(dir);
    };
    const whole = await move([rangeOf(0, 1)], []);
    await move([{ start: 0, end: 16 }], [{ start: 16, end: 128 }]);
    await expect.poll(() => bytesUnder(dir)).toBeLessThan(0.25 * whole);
    await move([{ start: 0, end: 16 }, rangeOf(1, 2)], [{ start: 16, end: 64 }]);
    expect([...cacheSizes.values()].reduce((sum, size) => sum + size)).toBeLessThan(0.17 * memoryBytes);
    expect(contentsOf(backend, other)).toEqual(contents);
  });
});

it('counts reads and writes by key group', async () => {
  const backend = await new Rig().backend({ range: rangeOf(0, 2) });
  const key = keyIn(5);
  backend.value('v').set(key, 1);
  backend.value('v').get(key);
  backend.list('l').push(key, 1);
  expect([...backend.list('l').values(key)]).toEqual([1]);
  backend.timers('t').set(keyIn(9), 1);
  expect(backend.load()).toEqual(Array.from({ length: 128 }, (_, group) => ({ 5: 4, 9: 1 })[group] ?? 0));
});
