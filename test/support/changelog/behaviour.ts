import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { type Backend, type Progress, readCheckpoint, subtaskOf } from 'keygroups';
import { describe, expect, it } from 'vitest';
import { coded } from '../coded.js';
import { altered, connect, keysTo, type MakeLog, readAll, Rig, type Run } from './rig.js';

/** Everything in the backends, in an order that the parallelism does not change. */
export function contentsOf(backends: readonly Backend[]): string[] {
  const rows = backends.flatMap((backend) => {
    const [map, list] = [backend.map('map'), backend.list('list')];
    return [
      ...[...backend.value('v').entries()].map((entry) => ['v', entry]),
      ...[...backend.value('dropped').entries()].map((entry) => ['dropped', entry]),
      ...[...map.keys()].map((key) => ['map', key, [...map.entries(key)]]),
      ...[...list.keys()].map((key) => ['list', key, [...list.values(key)]]),
      ...[...backend.timers('timers').due(Infinity)].map((timer) => ['timer', timer]),
    ];
  });
  return rows.map((row) => JSON.stringify(row)).sort();
}

/** Changes every kind of state, in every way. */
function changeEverything({ backends }: Run, round: number): void {
  for (let index = 0; index < 40; index++) {
    const key = `key-${index}`;
    const backend = backends[subtaskOf(key, backends.length)]!;
    const turn = (index + round) % 4;
    if (turn === 0) {
      backend.value('v').delete(key);
      backend.map('map').clear(key);
      backend.list('list').clear(key);
      backend.timers('timers').delete(key, round - 1);
    } else {
      backend.value('v').set(key, round);
      backend.value('dropped').set(key, round);
      // More fields than `clear` would otherwise delete one by one.
      for (let field = 0; field < (index === 1 ? 600 : 2); field++)
        backend.map('map').set(key, field + round, round);
      backend.list('list').push(key, round);
      backend.timers('timers').set(key, round);
    }
  }
  if (round % 3 === 0) for (const backend of backends) backend.drop('dropped');
}

/** What backends must do on any `Changelog`. */
export function behaviour(make: MakeLog): void {
  const newRig = async (partitions = 1): Promise<Rig> => new Rig((await make(partitions)).changelog);

  describe('light checkpoints', () => {
    it('restore the state, offsets and meta of their barrier, and upload nothing', async () => {
      const rig = await newRig(2);
      const run = (await rig.start()).write({ a: 1, b: 1, c: 1 });
      const snapshot = await run.light('1');
      expect(snapshot.snapshotId).toBeUndefined();
      const uploaded = readdirSync(join(rig.store, 'data'));

      run.write({ a: 2, b: undefined, d: 2 });
      const committing = run.job.checkpoint(run.backends, { light: true, offsets: { source: '2' }, meta: 7 });
      run.write({ a: 3, c: undefined, e: 3 });
      expect(await committing).toMatchObject({ snapshotId: snapshot.id, bytesUploaded: 0 });
      expect(readdirSync(join(rig.store, 'data'))).toEqual(uploaded);

      const next = await rig.start();
      expect(next.values()).toEqual({ a: 2, c: 1, d: 2 });
      expect(next.backend.restored).toMatchObject({
        checkpoint: { offsets: { source: '2' }, handles: [{ meta: 7 }] },
        changelog: { snapshotId: snapshot.id, exact: true, recordsReplayed: 3, recordsTrimmed: 0 },
      });
    });

    it('cover every kind of state, clear and drop, through rescales and from the log alone', async () => {
      const rig = new Rig((await make(3)).changelog, { retain: 20 }); // So that the whole log stays.
      const plain = await new Rig(rig.changelog).start({ changelog: undefined });
      await (await rig.start()).snapshot();
      let round = 0;
      for (const parallelism of [2, 3, 1, 2]) {
        const run = await rig.start({}, parallelism);
        for (let commits = 0; commits < 3; commits++) {
          for (const target of [run, plain]) changeEverything(target, round);
          round++;
          await run.light();
        }
        changeEverything(run, 99);
        await run.flush();
        await run.close();
      }
      const expected = contentsOf(plain.backends);
      const fromLog = await rig.start({ cleanStart: true }, 2);
      expect(fromLog.backend.restored).toMatchObject({
        bytesDownloaded: 0,
        changelog: { snapshotId: undefined },
      });
      expect(contentsOf(fromLog.backends)).toEqual(expected);
      expect(contentsOf((await rig.start()).backends)).toEqual(expected);
    });

    it('keep the earlier offset of a quiet log', async () => {
      const rig = await newRig();
      const run = (await rig.start()).write({ a: 1 });
      await run.snapshot('1');
      const offsetsIn = (checkpoint: unknown): unknown =>
        JSON.stringify(checkpoint).match(/"positions":.*/)![0];
      const busy = await run.write({ a: 2 }).light('2');
      expect(offsetsIn(await run.light())).toEqual(offsetsIn(busy));
      expect(await rig.peek()).toMatchObject({ values: { a: 2 }, checkpoint: { offsets: { source: '2' } } });
    });

    it('are not committed until the log has acknowledged every change', async () => {
      const rig = await newRig();
      let down = false;
      const changelog = altered(rig.changelog, (real) => ({
        append: (...call) => (down ? Promise.reject(new Error('down')) : real.append(...call)),
      }));
      const run = (await rig.start({ changelog })).write({ a: 1 });
      const { id } = await run.snapshot();
      down = true;
      await expect(run.write({ a: 2, b: 2 }).light()).rejects.toThrow(coded('UNAVAILABLE', /down/));
      expect((await readCheckpoint(rig.store))!.id).toBe(id);
      down = false;
      await run.write({ b: 3 }).light();
      expect((await rig.peek()).values).toEqual({ a: 2, b: 3 });
    });

    it('work on an empty log, and on one record at offset 0 (quix-streams#1017)', async () => {
      const rig = await newRig(2);
      const run = await rig.start();
      await run.snapshot();
      await run.light();
      expect((await rig.peek()).values).toEqual({});
      const one = ['ada', 'bob', 'cy', 'di'].find((key) => subtaskOf(key, 2) === 1);
      await run.write({ [one!]: 1 }).light();
      expect(await (await connect(rig.changelog)).bounds(1)).toEqual({ start: 0, end: 1 });
      for (const cleanStart of [false, true])
        expect((await rig.peek({ cleanStart })).values).toEqual({ [one!]: 1 });
    });
  });

  describe('records that were never committed', () => {
    it('are not applied, and are superseded in the log', async () => {
      const rig = await newRig(2);
      const run = await rig.start();
      await run.snapshot();
      await run.write({ a: 1, b: 1, untouched: 1 }).light();
      await run.write({ a: 2, b: undefined, c: 2 }).flush();
      await run.write({ a: 3 }).flush();
      expect(await rig.lastRecords()).toEqual({ a: 3, c: 2, untouched: 1 });

      const next = await rig.start();
      expect(next.values()).toEqual({ a: 1, b: 1, untouched: 1 });
      expect(next.backend.restored.changelog!.recordsTrimmed).toBe(3);
      expect(await rig.lastRecords()).toEqual(next.values());
    });

    it('are all trimmed when there is no checkpoint', async () => {
      const rig = await newRig(2);
      await (await rig.start()).write({ a: 1, b: 1 }).flush();
      expect((await rig.start()).values()).toEqual({});
      expect(await rig.lastRecords()).toEqual({});
    });

    it('are adopted on request, with their states listed and their lists in order', async () => {
      const rig = await newRig(2);
      const run = (await rig.start()).write({ a: 1 });
      for (const item of [1, 2]) run.backend.list('list').push('a', item);
      await run.flush();

      const next = await rig.start({ adoptChangelog: true });
      expect(next.backend.restored.changelog!.exact).toBe(false);
      expect(next.backend.states()).toEqual([
        { name: 'list', kind: 'list' },
        { name: 'v', kind: 'value' },
      ]);
      next.backend.list('list').push('a', 3);
      await next.light();
      const last = await rig.start({ adoptChangelog: true });
      expect([last.values(), [...last.backend.list('list').values('a')]]).toEqual([{ a: 1 }, [1, 2, 3]]);
    });

    it("never reach restored state when they are a fenced writer's, below the new owner's offset", async () => {
      const rig = new Rig((await make(1)).changelog, { retain: 10 });
      const zombie = await rig.start();
      await zombie.snapshot();
      await zombie.write({ a: 1, b: 1, c: 1 }).light();
      const owner = await rig.start();
      await owner.snapshot();
      await owner.write({ a: 2 }).light();

      await expect(zombie.write({ a: 'late', b: undefined, d: 'late' }).light()).rejects.toThrow(
        coded('FENCED'),
      );
      const expected = { a: 2, b: 1, c: 2 };
      // The first commit only finds them. The second has the repairs too.
      for (let commit = 0; commit < 2; commit++) {
        await owner.write({ c: 2 }).light();
        for (const cleanStart of [false, true])
          expect((await rig.peek({ cleanStart })).values).toEqual(expected);
      }
      expect(await rig.lastRecords()).toEqual(expected);
    });

    it('are repaired by an owner that writes nothing, or else by the next', async () => {
      const rig = new Rig((await make(1)).changelog, { retain: 10 });
      const zombie = await rig.start();
      await zombie.snapshot();
      await zombie.write({ a: 1 }).light();
      const owner = await rig.start();
      await owner.snapshot();
      await zombie.write({ a: 'late' }).flush();
      await owner.light();
      await owner.light();
      expect(await rig.lastRecords()).toEqual({ a: 1 });

      await zombie.write({ b: 'late' }).flush();
      await owner.light();
      expect((await rig.start()).values()).toEqual({ a: 1 });
      expect(await rig.lastRecords()).toEqual({ a: 1 });
    });

    it('include our own, when an append that was given up lands after later ones', async () => {
      const rig = await newRig();
      let land: (() => Promise<unknown>) | undefined;
      const changelog = altered(rig.changelog, (real) => ({
        async append(...call) {
          if (land) return real.append(...call);
          land = () => real.append(...call);
          throw new Error('timed out');
        },
      }));
      const run = await rig.start({ changelog });
      await run.snapshot();
      await expect(run.write({ a: 1 }).light()).rejects.toThrow(coded('UNAVAILABLE'));
      await run.write({ a: 2 }).light();
      await land!();
      await run.write({ b: 1 }).light();
      expect((await rig.peek()).values).toEqual({ a: 2, b: 1 });
    });

    it('include all that came after an older checkpoint that is restored', async () => {
      const rig = new Rig((await make(1)).changelog, { retain: 10 });
      const run = await rig.start();
      await run.snapshot();
      const older = await run.write({ a: 1 }).light();
      await run.write({ a: 2, b: 2 }).snapshot();
      const newer = await run.write({ c: 3 }).light();

      const next = await rig.start({ from: older });
      await next.light();
      await next.write({ d: 4 }).light();
      for (const cleanStart of [false, true]) {
        expect((await rig.peek({ cleanStart })).values).toEqual({ a: 1, d: 4 });
        expect((await rig.peek({ cleanStart, from: newer })).values).toEqual({ a: 2, b: 2, c: 3 });
      }
    });
  });

  describe('a restore', () => {
    it('can stop at any step of its replay or trim, and run again (kafka#15044)', async () => {
      const rig = await newRig();
      const run = await rig.start();
      await run.snapshot();
      for (let round = 1; round <= 3; round++) await run.write(keysTo(10 * round, round)).light();
      await run.write(keysTo(40, 'uncommitted')).flush();

      const dir = join(rig.root, 'again');
      const phases = new Set<string>();
      let restored: Run | undefined;
      // One step for each call to the log and each report of progress, after it took effect.
      // A trim that was appended is more for the next restore to read, so the last one is let through.
      for (let steps = 1, trims = 0; !restored; steps++) {
        const abort = new AbortController();
        let left = trims < 2 ? steps : Infinity;
        const step = <T>(result: T): T => (--left === 0 && abort.abort(new Error('stopped')), result);
        const changelog = altered(rig.changelog, (real) => ({
          read: (...call) => real.read(...call).then(step),
          append: (...call) =>
            real
              .append(...call)
              .then(step)
              .finally(() => trims++),
        }));
        const onProgress = ({ phase, done, total }: Progress): void =>
          void step(done === total && phases.add(phase));
        restored = await rig
          .start({ dir, changelog, onProgress, signal: abort.signal })
          .catch((error: unknown) => {
            expect(error).toBe(abort.signal.reason);
            return undefined;
          });
      }
      expect([...phases]).toEqual(expect.arrayContaining(['replay', 'trim']));
      expect(restored.values()).toEqual(keysTo(30, 3));
      expect(await rig.lastRecords()).toEqual(keysTo(30, 3));
    });

    it("fails with INEXACT once the log's start has passed the snapshot (kafka#22478)", async () => {
      const { changelog, dropBefore } = await make(2);
      const rig = new Rig(changelog);
      const run = await rig.start();
      const snapshot = await run.write(keysTo(20, 1)).snapshot('1');
      await run.write(keysTo(20, 2)).light('2');
      const { end } = await (await connect(changelog)).bounds(1);
      await run.write(keysTo(20, 3)).light('3');
      run.backend.list('list').push('a', 'uncommitted');
      await run.flush();
      await dropBefore(1, end);

      const before = await readAll(await connect(changelog), 0);
      const refused = rig.start();
      await expect(refused).rejects.toThrow(
        coded('INEXACT', new RegExp(`checkpoint ${snapshot.id}.*bestEffort`)),
      );
      await expect(refused).rejects.toMatchObject({ snapshotId: snapshot.id });
      expect(await readAll(await connect(changelog), 0)).toEqual(before);

      const best = await rig.start({ bestEffort: true });
      expect(best.backend.restored).toMatchObject({
        changelog: { exact: false },
        checkpoint: { offsets: { source: '3' } },
      });
      best.backend.list('list').push('a', 'next');
      expect([best.values(), [...best.backend.list('list').values('a')]]).toEqual([
        keysTo(20, 3),
        ['uncommitted', 'next'],
      ]);

      const rewound = await rig.start({ from: await readCheckpoint(rig.store, snapshot.id) });
      expect([rewound.values(), rewound.backend.restored.checkpoint!.offsets]).toEqual([
        keysTo(20, 1),
        { source: '1' },
      ]);
      await rewound.light();
      await rewound.write({ z: 1 }).light();
      expect((await rig.peek({ cleanStart: true })).values).toEqual({ ...keysTo(20, 1), z: 1 });
    });

    it('tells its log from another that has the same offsets', async () => {
      const [rig, other] = [await newRig(), await newRig()];
      for (const [value, one] of [rig, other].entries()) {
        const run = await one.start();
        await run.snapshot();
        await run.write({ a: value }).light();
      }
      await expect(rig.peek({ fromChangelog: other.changelog })).rejects.toThrow(
        coded('INEXACT', /another changelog/),
      );
      await expect(rig.start({ changelog: other.changelog })).rejects.toThrow(
        coded('INVALID', /another store or operator/),
      );
    });
  });
}
