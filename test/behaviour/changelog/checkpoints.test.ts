import { readdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import {
  type ChangelogConnection,
  copyCheckpoint,
  directoryStore,
  openBackend,
  openJob,
  planRestore,
  type Progress,
  readCheckpoint,
  warm,
} from 'keygroups';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { coded } from '../../support/coded.js';
import { tempDir } from '../../support/temp-dir.js';
import { altered, connect, keysTo, makeFileLog, readAll, Rig } from '../../support/changelog/rig.js';

const newRig = async (options = {}): Promise<Rig> => new Rig((await makeFileLog(1)).changelog, options);

/** The snapshot has `a: 1`, and the light checkpoint `a: 2`. */
async function committed() {
  const rig = await newRig();
  const run = await rig.start();
  const snapshot = await run.write({ a: 1 }).snapshot('1');
  return { rig, run, snapshot, light: await run.write({ a: 2 }).light('2') };
}

function gate(): { opened: Promise<void>; open: () => void } {
  let open!: () => void;
  return { opened: new Promise<void>((resolve) => (open = resolve)), open };
}

describe('a light checkpoint without its changelog', () => {
  it('is refused wherever it would pass for a snapshot', async () => {
    const { rig, snapshot, light } = await committed();
    const refusal = { code: 'INVALID', snapshotId: snapshot.id };
    const [dir, to] = [tempDir(), tempDir()];
    await expect(rig.start({ changelog: undefined })).rejects.toMatchObject(refusal);
    await expect(
      openBackend({ store: to, dir, fromStore: rig.store, bestEffort: true }),
    ).rejects.toMatchObject(refusal);
    await expect(copyCheckpoint({ store: rig.store, to })).rejects.toMatchObject(refusal);
    expect(() => planRestore(light, { start: 0, end: 128 })).toThrow(coded('INVALID', /is light/));
    const { snapshotId: _, ...disguised } = light;
    await expect(rig.start({ changelog: undefined, from: disguised })).rejects.toThrow(
      coded('INVALID', /Not a checkpoint/),
    );
  });

  it('has a snapshot that restores and copies alone, with its own offsets', async () => {
    const { rig, light } = await committed();
    const to = tempDir();
    expect(JSON.stringify(await copyCheckpoint({ store: rig.store, to, id: light.snapshotId! }))).not.toMatch(
      /changelog/,
    );
    const restored = await rig.peek({ store: to, fromChangelog: undefined });
    expect(restored).toMatchObject({ values: { a: 1 }, checkpoint: { offsets: { source: '1' } } });
  });

  it("warms its snapshot's files", async () => {
    const { rig } = await committed();
    const dir = tempDir();
    await warm({ store: rig.store, dir });
    expect(await rig.peek({ dir })).toMatchObject({ values: { a: 2 }, bytesDownloaded: 0 });
  });
});

describe('switching', () => {
  it('goes off, on again and to another log, and never takes a log with a hole for all the state', async () => {
    const { rig } = await committed();
    const off = await rig.start({ changelog: undefined, fromChangelog: rig.changelog });
    expect(JSON.stringify(await off.write({ unlogged: 1 }).snapshot())).not.toMatch(/changelog|snapshotId/);
    await expect(off.light()).rejects.toThrow(coded('INVALID', /no changelog/));

    const on = await rig.start();
    await on.light();
    await on.write({ b: 1 }).light();
    expect((await rig.peek({ cleanStart: true })).values).toEqual({ a: 2, unlogged: 1, b: 1 });

    const { changelog } = await makeFileLog(2);
    const moved = await rig.start({ changelog, fromChangelog: rig.changelog });
    await moved.light();
    await moved.write({ c: 1 }).light();
    expect((await rig.peek({ fromChangelog: changelog, cleanStart: true })).values).toEqual({
      a: 2,
      unlogged: 1,
      b: 1,
      c: 1,
    });
  });

  it("forks without touching the source's log", async () => {
    const { rig, run } = await committed();
    await run.write({ a: 'uncommitted' }).flush();
    await run.close(); // It truncates in the background.
    const before = await readAll(await connect(rig.changelog), 0);
    const fork = await newRig();
    await expect(fork.start({ fromStore: rig.store, changelog: rig.changelog })).rejects.toThrow(
      coded('INVALID', /fromChangelog/),
    );
    const forked = await fork.start({ fromStore: rig.store, fromChangelog: rig.changelog });
    await forked.light();
    await forked.write({ b: 1 }).light();
    expect((await fork.peek()).values).toEqual({ a: 2, b: 1 });
    expect(await readAll(await connect(rig.changelog), 0)).toEqual(before);
  });
});

describe('snapshots', () => {
  it('are found locally, and the other local copies are deleted', async () => {
    const rig = await newRig();
    const dir = tempDir();
    const cache = (): string[] =>
      readdirSync(join(dir, 'keygroups-local/cache')).filter((name) => name !== 'seal');
    const first = await rig.start({ dir });
    await first.write({ a: 1 }).snapshot();
    await first.write({ a: 2 }).light();
    await first.close();
    const second = await rig.start({ dir });
    expect(second.backend.restored).toMatchObject({ bytesDownloaded: 0, changelog: { recordsReplayed: 1 } });
    await second.close();
    const stale = cache();
    expect(stale).not.toEqual([]);

    const elsewhere = await rig.start({ strategy: 'copy' });
    await elsewhere.snapshot();
    await elsewhere.write({ a: 3 }).light();
    expect((await rig.peek({ dir })).values).toEqual({ a: 3 });
    expect(cache().filter((name) => stale.includes(name))).toEqual([]);
  });

  it('that are damaged give way to an earlier one, then to the whole log, then to CORRUPT', async () => {
    const rig = await newRig({ retain: 5 });
    const data = join(rig.store, 'data');
    await (await rig.start()).snapshot();
    const run = await rig.start();
    const earlier = await run.write({ a: 1 }).snapshot();
    const earlierObjects = readdirSync(data);
    await run.write({ b: 1 }).snapshot();
    await run.write({ c: 1 }).light();
    const values = { a: 1, b: 1, c: 1 };

    for (const name of readdirSync(data)) if (!earlierObjects.includes(name)) rmSync(join(data, name));
    expect(await rig.peek({ dir: tempDir() })).toMatchObject({
      values,
      changelog: { snapshotId: earlier.id, exact: true },
    });
    rmSync(data, { recursive: true });
    expect(await rig.peek({ dir: tempDir() })).toMatchObject({
      values,
      changelog: { snapshotId: undefined, exact: true },
    });
    await (
      await connect(rig.changelog)
    ).truncate!(0, 1);
    await expect(rig.peek({ dir: tempDir(), bestEffort: true })).rejects.toThrow(
      coded('CORRUPT', /is missing/),
    );
  });

  it('are never overtaken by the light checkpoints that follow them', async () => {
    const rig = await newRig();
    const real = directoryStore(rig.store);
    const upload = gate();
    const run = await rig.start({
      store: { ...real, put: (...call) => upload.opened.then(() => real.put(...call)) },
    });
    const snapshot = run.write({ a: 1 }).snapshot();
    const light = run.write({ a: 2 }).light();
    await run.flush(); // The log has all that the light checkpoint needs.
    upload.open();
    expect((await light).snapshotId).toBe((await snapshot).id);
    expect((await rig.peek()).values).toEqual({ a: 2 });
  });

  it('must be by the backend that commits on top of them', async () => {
    const { rig, run: outliving } = await committed();
    const between = await rig.start();
    await between.write({ b: 'another history' }).snapshot();

    const job = await openJob({ store: rig.store });
    const commit = async (light: boolean) =>
      job.commit([await outliving.backend.snapshot({ checkpointId: job.nextCheckpointId(), light })]);
    await expect(commit(true)).rejects.toThrow(coded('SUPERSEDED', /not light/));
    await commit(false);
    outliving.write({ c: 1 });
    await commit(true);
    await job.close();
    expect((await rig.peek()).values).toEqual({ a: 2, c: 1 });
  });

  it('are taken again after the log lost records under a running backend', async () => {
    const rig = await newRig();
    let target: ChangelogConnection | undefined;
    const changelog = altered(rig.changelog, (real) => ({
      append: (...call) => (target ?? real).append(...call),
      bounds: (...call) => (target ?? real).bounds(...call),
    }));
    const run = await rig.start({ changelog });
    await run.snapshot();
    await run.write({ a: 1 }).light();
    await run.write({ b: 1 }).light();
    rmSync(join(rig.changelog.location, 'batches-0'), { recursive: true });
    target = await connect(rig.changelog);

    await expect(run.write({ c: 1 }).light()).rejects.toThrow(coded('SUPERSEDED'));
    expect((await run.light()).snapshotId).toBeUndefined();
    await run.write({ d: 1 }).light();
    expect((await rig.peek({ cleanStart: true })).values).toEqual({ a: 1, b: 1, c: 1, d: 1 });
  });
});

describe('compaction during a replay', () => {
  /** A log whose limits have run out by the time that a replay has made progress. */
  function expiring(rig: Rig, compacted: boolean) {
    vi.useFakeTimers({ toFake: ['Date'] });
    onTestFinished(() => void vi.useRealTimers());
    const compaction = { lagMs: 3_600_000, tombstoneMs: 3_600_000 };
    return {
      fromChangelog: altered(rig.changelog, (real) => ({
        compaction,
        read: async (partition, span) => ({
          ...(await real.read(partition, span))!,
          compacted: compacted && span.start === 0,
        }),
      })),
      onProgress: ({ phase }: Progress) => {
        if (phase === 'replay') vi.setSystemTime(Date.now() + compaction.lagMs);
      },
    };
  }

  it('is INEXACT if an uncommitted record has grown too old by its end', async () => {
    const { rig, run } = await committed();
    await run.write({ a: 'uncommitted' }).flush();
    const options = expiring(rig, false);
    expect((await rig.peek({ ...options, onProgress: undefined })).values).toEqual({ a: 2 });
    await expect(rig.peek(options)).rejects.toThrow(coded('INEXACT', /old enough/));
  });

  it('gives way to a snapshot if the whole log took longer than its tombstones last', async () => {
    const rig = await newRig();
    const run = await rig.start();
    await run.snapshot();
    const { id } = await run.write({ a: 1 }).snapshot();
    const options = { ...expiring(rig, true), cleanStart: true };
    expect((await rig.peek({ ...options, onProgress: undefined })).changelog!.snapshotId).toBeUndefined();
    expect(await rig.peek(options)).toMatchObject({ values: { a: 1 }, changelog: { snapshotId: id } });
  });
});

describe('unsent changes', () => {
  it('spill to disk beyond their share of memory, and arrive in order', async () => {
    const rig = await newRig();
    const dir = tempDir();
    const spilled = (): string[] =>
      readdirSync(join(dir, 'keygroups-local/work')).filter((name) => name.endsWith('.unsent'));
    const run = await rig.start({ dir, memoryBytes: 2 ** 20 });
    await run.snapshot();
    for (let round = 0; round < 3; round++) run.write(keysTo(2000, String(round).repeat(200)));
    expect(run.backend.stats().changelogPendingBytes).toBeGreaterThan(1e6);
    expect(spilled().length).toBeGreaterThan(10);

    await run.light();
    expect([spilled(), run.backend.stats().changelogPendingBytes]).toEqual([[], 0]);
    expect(run.backend.stats().changelogBytesSinceSnapshot).toBeGreaterThan(1.2e6);
    expect((await rig.peek()).values).toEqual(keysTo(2000, '2'.repeat(200)));
  });

  it('hold up neither an abort nor close when the log hangs', async () => {
    const rig = await newRig();
    const run = await rig.start({
      changelog: altered(rig.changelog, () => ({ append: () => new Promise(() => {}) })),
    });
    await run.snapshot();
    const abort = new AbortController();
    const committing = run
      .write({ a: 1 })
      .job.checkpoint(run.backends, { light: true, signal: abort.signal });
    abort.abort(new Error('enough'));
    await expect(committing).rejects.toThrow('enough');
    await run.close();
    expect((await rig.peek()).values).toEqual({});
  });
});

describe('misuse', () => {
  it.each([
    [{ changelog: './log' }, /must be a Changelog/],
    [{ fromChangelog: null }, /must be a Changelog/],
    [{ bestEffort: 'yes' }, /bestEffort/],
    [{ changelog: undefined, adoptChangelog: true }, /needs a changelog/],
    [{ store: join('no', 'job', 'here') }, /call openJob/],
  ])('is INVALID: %j', async (options, message) => {
    await expect((await newRig()).start(options as object)).rejects.toThrow(coded('INVALID', message));
  });

  it('is INVALID when operators share a log, or only some handles are light', async () => {
    const shared = await newRig({ operators: ['default', 'other'] });
    await shared.start();
    await expect(shared.start({ operator: 'other' })).rejects.toThrow(
      coded('INVALID', /another store or operator/),
    );

    const rig = await newRig();
    const { job, backends } = await rig.start({}, 2);
    const checkpointId = job.nextCheckpointId();
    const handles = await Promise.all(
      backends.map((backend, index) => backend.snapshot({ checkpointId, light: index === 0 })),
    );
    await expect(job.commit(handles)).rejects.toThrow(coded('INVALID', /Only some/));
    expect(await readCheckpoint(rig.store)).toBeUndefined();
  });

  it('is INVALID when a log is adopted with another number of key groups', async () => {
    const { rig } = await committed();
    await expect(new Rig(rig.changelog, { keyGroups: 64 }).start({ adoptChangelog: true })).rejects.toThrow(
      coded('INVALID', /128 key groups/),
    );
  });
});
