// A rescale beside the other things that a backend does.
import { describe, expect, it } from 'vitest';
import { type Backend, fileChangelog, rangeOf, type Ranges } from 'keygroups';
import { HeldArrival } from '../../support/background.js';
import { interceptRocksDB } from '../../support/intercepted-calls.js';
import { hold } from '../../support/intercepted-store.js';
import { contentsOf, failure, Rig, rows, set } from '../../support/rig.js';
import { even, Fleet, keyIn, KEYS } from './support.js';

const ENDS = [rangeOf(0, 4), rangeOf(3, 4)];
const MIDDLE = { start: 32, end: 96 };

describe('a shard that loses its middle', () => {
  it('uploads the files that its two ends share once', async () => {
    const fleet = await Fleet.of(even(1, 2), () => ({ shards: 1 }));
    await fleet.rescale([ENDS, MIDDLE]);
    fleet.change(1);
    fleet.store.calls.length = 0;
    await fleet.running.checkpoint(fleet.backends);
    // A log for each backend.
    expect(fleet.store.calls.filter((call) => call.startsWith('put data'))).toHaveLength(2);
    await fleet.open(even(2));
    fleet.expectRight();
  });

  it('takes it back, changed, and is one shard again', async () => {
    const fleet = await Fleet.of(even(1, 2), () => ({ shards: 1 }));
    for (const [round, next] of [[ENDS, MIDDLE], even(1, 2)].entries()) {
      fleet.change(round);
      await fleet.rescale(next);
      fleet.expectRight();
    }
    await fleet.backends[0]!.idle();
    expect(fleet.backends[0]!.stats().shards).toBe(1);
    fleet.expectRight();
  });
});

describe('a rescale', () => {
  it('is aborted at once while it waits for a prepare of the same turn', async () => {
    const fleet = await Fleet.of(even(2, 2));
    const [backend] = fleet.backends;
    fleet.change(1);
    const options = { range: rangeOf(0, 1), from: await fleet.running.checkpoint(fleet.backends) };
    const download = hold(fleet.store, /^get data/);
    const [controller, reason] = [new AbortController(), new Error('no')];
    const { signal } = controller;
    const prepared = backend!.prepare(options);
    const waiting = [backend!.prepare({ ...options, signal }), backend!.rescale({ ...options, signal })];
    await download.reached;
    controller.abort(reason);
    await Promise.all(waiting.map((call) => expect(call).rejects.toBe(reason)));
    download.release();
    await prepared;
  }, 20_000);

  it('keeps what was prepared for the next one while it was under way', async () => {
    const fleet = await Fleet.of(even(2, 2));
    const [backend, other] = fleet.backends;
    fleet.change(1);
    const from = await fleet.running.checkpoint(fleet.backends);
    const first = hold(fleet.store, /^get data/);
    const moving = backend!.rescale({ range: { start: 0, end: 96 }, from });
    await first.reached;
    const prepared = backend!.prepare({ range: rangeOf(0, 1), from });
    first.release();
    await Promise.all([moving, prepared, other!.rescale({ range: rangeOf(3, 4), from })]);
    const [report] = await fleet.rescale(even(1, 2));
    expect(report!.bytesDownloaded).toBe(0);
    fleet.expectRight();
  });

  it('does not serve a regained key from a prefetch that began before it was lost', async () => {
    const fleet = await Fleet.of(even(1, 2));
    fleet.change(1);
    await fleet.running.checkpoint(fleet.backends);
    await fleet.open(even(1, 2));
    const loading = fleet.backends[0]!.value('count').prefetch(KEYS);
    await fleet.rescale([[], rangeOf(0, 1)]);
    fleet.change(2);
    await Promise.all([fleet.rescale(even(1, 2)), loading]);
    fleet.expectRight();
  });

  it('reads a regained map afresh, after many of its fields were deleted', async () => {
    const fleet = await Fleet.of(even(1, 2));
    const [first, second] = fleet.backends.map((backend) => backend.map<number, number>('m'));
    const key = keyIn(0);
    // A map that is used as a queue gets an index of its fields.
    for (let field = 0; field < 3000; field++) {
      first!.set(key, field, 0);
      first!.delete(key, field - 1);
      expect([...first!.entries(key)]).toHaveLength(1);
    }
    await fleet.rescale([[], rangeOf(0, 1)]);
    second!.set(key, 5, 1);
    await fleet.rescale(even(1, 2));
    expect([...first!.entries(key)]).toEqual([
      [5, 1],
      [2999, 0],
    ]);
  });

  it('takes its key groups back when it fails after a write has, so that a checkpoint names the real cause', async () => {
    const fleet = await Fleet.of(even(1, 1));
    const [backend] = fleet.backends;
    const reason = new Error('no');
    const moving = backend!.rescale({ range: rangeOf(0, 2), from: Promise.reject(reason) });
    interceptRocksDB('batch_write', () => {
      throw new Error('IO error: No space left on device');
    });
    expect(() => backend!.value('v').set(keyIn(0), 'x'.repeat(2 ** 20))).toThrow('No space');
    await expect(moving).rejects.toBe(reason);
    await expect(fleet.running.checkpoint(fleet.backends)).rejects.toMatchObject(
      failure('UNAVAILABLE', 'No space'),
    );
  });

  it('puts new items of a gained list after those of an owner that had pushed more', async () => {
    const fleet = await Fleet.of(even(1, 2));
    const [old, fresh] = fleet.backends;
    old!.list('l').pushAll(keyIn(0), [1, 2]);
    await fleet.rescale([[], rangeOf(0, 1)]);
    fresh!.list('l').push(keyIn(0), 3);
    expect([...fresh!.list('l').values(keyIn(0))]).toEqual([1, 2, 3]);
  });

  it.each(['compact', 'idle', 'close'] as const)('can meet %s at any moment', async (call) => {
    const fleet = await Fleet.of(even(2, 2), () => ({ shards: 1 }));
    const layouts: Ranges[][] = [[ENDS, MIDDLE], even(2, 2), [MIDDLE, ENDS]];
    for (const [round, next] of layouts.entries()) {
      fleet.change(round);
      const from = await fleet.running.checkpoint(fleet.backends);
      const meet = async (backend: Backend, at: number): Promise<void> => {
        const early = call === 'close' ? undefined : backend[call]();
        let late: Promise<void> | undefined;
        const phase = ['fetch', 'open', 'merge'][round];
        const onProgress = (event: { phase: string }): void => {
          if (event.phase === phase) late ??= backend[call]();
        };
        await backend.rescale({ range: next[at]!, from, onProgress }).catch((error: unknown) => {
          expect([call, error]).toMatchObject(['close', failure('CLOSED')]);
        });
        await Promise.all([early, late]);
      };
      await Promise.all(fleet.backends.map(meet));
      if (call === 'close') await fleet.open(next);
      fleet.expectRight();
    }
  });

  it('moves the key groups of one operator, and leaves those of another', async () => {
    const rig = new Rig();
    const job = await rig.job({ operators: ['a', 'b'] });
    const open = (operator: string) =>
      Promise.all(even(1, 2).map((range) => rig.backend({ operator, range })));
    const [a, b] = [await open('a'), await open('b')];
    const [inA, inB] = [set(a[0]!, rows(50, 'a')), set(b[0]!, rows(50, 'b'))];
    for (const moving of [a, b]) {
      const from = job.checkpoint([...a, ...b]);
      await Promise.all(moving.map((backend, at) => backend.rescale({ range: at ? ENDS : MIDDLE, from })));
      expect([contentsOf(...a), contentsOf(...b)]).toEqual([inA, inB]);
    }
    const from = await job.checkpoint([...a, ...b]);
    expect(await rig.restore(from, { operator: 'a' })).toEqual(inA);
    expect(await rig.restore(from, { operator: 'b' })).toEqual(inB);
  });
});

describe('a lazy backend', () => {
  async function remote(): Promise<{ fleet: Fleet; arrival: HeldArrival; contents: Record<string, string> }> {
    const [fleet, arrival] = [await Fleet.of(even(1, 2)), new HeldArrival()];
    const contents = set(fleet.backends[0]!, rows(4000));
    await fleet.backends[0]!.compact();
    await fleet.running.checkpoint(fleet.backends);
    await fleet.open(even(1, 2), { ...arrival.options, store: fleet.raw });
    return { fleet, arrival, contents };
  }

  it('goes on with a scan after the files of the key groups that it lost were collected', async () => {
    const { fleet, arrival, contents } = await remote();
    const [backend, other] = fleet.backends;
    const scan = backend!.value<string, string>('v').entries();
    await other!.prepare({ range: rangeOf(1, 2) });
    await fleet.rescale(even(2, 2));
    arrival.release();
    await Promise.all([backend!.ready(), other!.compact()]);
    for (let again = 0; again < 4; again++) await fleet.running.checkpoint(fleet.backends);
    await fleet.running.collect();
    expect({ ...Object.fromEntries(scan), ...contentsOf(other!) }).toEqual(contents);
  });

  it('answers ready for what it keeps, when it loses the rest meanwhile', async () => {
    const { fleet, arrival, contents } = await remote();
    const [backend] = fleet.backends;
    const keys = Object.keys(contents).slice(0, 1000);
    const waits = [backend!.ready(), backend!.ready(keys), backend!.value('v').prefetch(keys)];
    const settled = Promise.allSettled(waits);
    await fleet.rescale([
      { start: 0, end: 8 },
      { start: 8, end: 128 },
    ]);
    arrival.release();
    expect((await settled).filter(({ status }) => status === 'rejected')).toEqual([]);
    expect(contentsOf(...fleet.backends)).toEqual(contents);
  });
});

describe('with a changelog', () => {
  it('a backend that is slow to give up key groups cannot undo what their new owner writes', async () => {
    const fleet = await Fleet.of(even(1, 2), (rig) => ({
      changelog: fileChangelog(rig.dir(), { partitions: 1 }),
    }));
    const [old, fresh] = fleet.backends;
    const [moving, kept] = [keyIn(100), keyIn(0)];
    set(old!, { [moving]: 'old' });
    const from = await fleet.running.checkpoint(fleet.backends);
    let answer!: (checkpoint: typeof from) => void;
    const lost = old!.rescale({ range: rangeOf(0, 2), from: new Promise((resolve) => (answer = resolve)) });
    await fresh!.rescale({ range: rangeOf(1, 2), from });
    set(fresh!, { [moving]: 'new' });
    await fresh!.snapshot({ checkpointId: fleet.running.nextCheckpointId(), light: true });
    // Its next batch meets the new owner's record.
    for (let round = 0; round < 5; round++) {
      set(old!, { [kept]: 'x'.repeat(300_000) });
      await old!.drain();
    }
    answer(from);
    await lost;
    const contents = { [moving]: 'new', ...set(old!, { [kept]: 'kept' }) };
    const { changelog } = fleet.options;
    for (let round = 0; round < 3; round++) {
      const checkpoint = await fleet.running.checkpoint(fleet.backends, { light: true });
      expect(await fleet.restore(checkpoint, { fromChangelog: changelog, cleanStart: true })).toEqual(
        contents,
      );
    }
  });
});
