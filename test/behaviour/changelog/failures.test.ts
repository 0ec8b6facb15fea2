import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { readdirSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { directoryStore, KeyGroupsError, readCheckpoint } from 'keygroups';
import { beforeEach, describe, expect, it, onTestFinished, vi } from 'vitest';
import { coded } from '../../support/coded.js';
import { interceptFs } from '../../support/intercepted-calls.js';
import { runNode } from '../../support/run-node.js';
import { tempDir } from '../../support/temp-dir.js';
import { altered, keysTo, makeFileLog, Rig } from '../../support/changelog/rig.js';

const disk = { spillsToRefuse: 0 };

beforeEach(() => {
  disk.spillsToRefuse = 0;
  interceptFs('writeFileSync', (write, path, ...rest) => {
    if (!String(path).endsWith('.unsent') || disk.spillsToRefuse === 0) return write(path, ...rest);
    disk.spillsToRefuse--;
    write(path, 'a part');
    throw Object.assign(new Error('no space left on device'), { code: 'ENOSPC' });
  });
});

const PATIENCE = { timeout: 60_000 };
const MANY = keysTo(3000, 'x'.repeat(200));

/** A run that has a snapshot. `log.before` runs ahead of each append and truncation. */
async function started(memoryBytes = 2 ** 20) {
  const rig = new Rig((await makeFileLog(1)).changelog);
  const dir = tempDir();
  const log = { before: (_call: string): unknown => undefined };
  const changelog = altered(rig.changelog, (real) => ({
    append: async (...call) => (await log.before('append'), real.append(...call)),
    truncate: async (...call) => (await log.before('truncate'), real.truncate!(...call)),
  }));
  const errors: unknown[] = [];
  const listener = (event: unknown): void => void errors.push((event as { error: unknown }).error);
  subscribe('keygroups:background-error', listener);
  onTestFinished(() => void unsubscribe('keygroups:background-error', listener));
  const run = await rig.start({ dir, changelog, memoryBytes });
  const snapshot = await run.snapshot();
  const work = join(dir, 'keygroups-local/work');
  const spilled = (): string[] =>
    readdirSync(work)
      .filter((name) => name.endsWith('.unsent'))
      .map((name) => join(work, name));
  return { rig, run, log, errors, snapshot, spilled };
}

function failing(times: number, call = 'append'): (call: string) => void {
  return (made) => {
    if (made === call && times-- > 0) throw new Error('down');
  };
}

describe('a spill', () => {
  it('that the disk refuses costs nothing', async () => {
    const { rig, run, errors, snapshot, spilled } = await started();
    disk.spillsToRefuse = 1;
    expect((await run.write(MANY).light()).snapshotId).toBe(snapshot.id);
    expect(errors).toEqual([coded('UNAVAILABLE', /no space/)]);
    expect(spilled()).toEqual([]);
    expect((await rig.peek({ cleanStart: true })).values).toEqual(MANY);
  });

  it('that memory cannot stand in for costs a snapshot', async () => {
    const { rig, run } = await started();
    disk.spillsToRefuse = Infinity;
    const values = keysTo(200, 'x'.repeat(100_000));
    expect(run.write(values).backend.stats().changelogPendingBytes).toBeLessThan(17 * 2 ** 20);
    await expect(run.light()).rejects.toThrow(coded('SUPERSEDED'));
    const { id } = await run.light();
    expect((await run.write({ a: 1 }).light()).snapshotId).toBe(id);
    expect((await rig.peek({ cleanStart: true })).values).toEqual({ ...values, a: 1 });
  });

  describe.each<[string, (path: string) => void]>([
    ['removed', (path) => rmSync(path)],
    ['cut short', (path) => truncateSync(path, 100)],
    ['overwritten', (path) => writeFileSync(path, 'other', { flag: 'r+' })],
  ])('whose file is %s', (_, harm) => {
    it('is under no light checkpoint', async () => {
      const { rig, run, errors, snapshot, spilled } = await started();
      const waiting = [run.write(MANY).light(), run.write({ a: 1 }).light()];
      harm(spilled()[0]!);
      await Promise.all(waiting.map((light) => expect(light).rejects.toThrow(coded('SUPERSEDED'))));
      expect(errors).toEqual([coded('CORRUPT', /missing or damaged/)]);
      expect((await readCheckpoint(rig.store))!.id).toBe(snapshot.id);
      const { id } = await run.light();
      expect((await run.write({ b: 1 }).light()).snapshotId).toBe(id);
      expect((await rig.peek({ cleanStart: true })).values).toEqual({ ...MANY, a: 1, b: 1 });
    });

    it('does not fail a snapshot, nor let the log stand in for it', async () => {
      const { rig, run, spilled } = await started();
      const snapshot = run.write(MANY).snapshot();
      harm(spilled()[0]!);
      await snapshot;
      expect((await rig.peek({ cleanStart: true })).values).toEqual(MANY);
    });
  });
});

describe('an append that fails', () => {
  it('is tried again with no further call, until nothing is pending', async () => {
    const { rig, run, log, errors } = await started();
    log.before = failing(3);
    run.write(MANY);
    await expect.poll(() => run.backend.stats().changelogPendingBytes, PATIENCE).toBe(0);
    expect(errors).toHaveLength(3);
    await run.light();
    expect((await rig.peek()).values).toEqual(MANY);
  });

  it('after it has landed leaves nothing pending either', async () => {
    const rig = new Rig((await makeFileLog(1)).changelog);
    const fail = failing(1);
    const changelog = altered(rig.changelog, (real) => ({
      append: (...call) => real.append(...call).finally(() => fail('append')),
    }));
    const run = await rig.start({ changelog });
    await expect(run.write({ a: 1 }).flush()).rejects.toThrow(coded('UNAVAILABLE'));
    await expect.poll(() => run.backend.stats().changelogPendingBytes, PATIENCE).toBe(0);
    await run.snapshot();
    expect((await rig.peek({ cleanStart: true })).values).toEqual({ a: 1 });
  });

  it('is tried ever less often, and not after close', async () => {
    const { run, log } = await started(2 ** 28);
    vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
    onTestFinished(() => void vi.useRealTimers());
    const attempts = (log.before = vi.fn(failing(Infinity)));
    await expect(run.write({ a: 1 }).light()).rejects.toThrow(coded('UNAVAILABLE'));
    await vi.advanceTimersByTimeAsync(60_000);
    const appends = (): number => attempts.mock.calls.filter(([call]) => call === 'append').length;
    const made = appends();
    expect(made).toBeGreaterThan(10);
    expect(made).toBeLessThan(35);
    await run.close();
    await vi.advanceTimersByTimeAsync(60_000);
    expect(appends()).toBe(made);
  });

  it('keeps no finished process alive', async () => {
    const script = `
      import { fileChangelog, openBackend, openJob } from 'keygroups';
      const [store, dir, path] = process.argv.slice(1);
      const append = () => Promise.reject(new Error('down'));
      const changelog = { connect: async (options) => ({ ...(await fileChangelog(path).connect(options)), append }) };
      const job = await openJob({ store });
      const backend = await openBackend({ store, dir, changelog, shards: 1 });
      backend.value('v').set('a', 1);
      await job.checkpoint([backend]).catch(({ code }) => console.log(code));`;
    const ending = await runNode(['--input-type=module', '-e', script, tempDir(), tempDir(), tempDir()]);
    expect(ending).toEqual({ status: 0, stdout: 'UNAVAILABLE\n', stderr: '' });
  });
});

it('lets a replaced owner that writes nothing stay silent', async () => {
  const { rig, run: zombie, log } = await started();
  await (await rig.start()).write({ a: 1 }).snapshot();
  vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout'] });
  onTestFinished(() => void vi.useRealTimers());
  await zombie.write({ a: 'late' }).flush(); // It finds the new owner's record, and wants to repair it.
  const calls = (log.before = vi.fn());
  await vi.advanceTimersByTimeAsync(5000);
  expect(calls).not.toHaveBeenCalledWith('append');
});

describe('drain', () => {
  const never = (): Promise<void> => new Promise(() => {});

  it('keeps a caller who heeds needsDrain from spilling, and rides out failures', async () => {
    const { rig, run, log } = await started(2 ** 25);
    const values = keysTo(30_000, 'x'.repeat(200));
    log.before = failing(2);
    disk.spillsToRefuse = 1000;
    let waits = 0;
    for (const [key, value] of Object.entries(values)) {
      if (!run.write({ [key]: value }).backend.needsDrain) continue;
      await run.backend.drain();
      expect(run.backend.needsDrain).toBe(false);
      waits++;
    }
    expect(waits).toBeGreaterThan(2);
    expect(disk.spillsToRefuse).toBe(1000);
    await run.light();
    expect((await rig.peek()).values).toEqual(values);
  });

  it('is CLOSED for every waiter when the backend closes', async () => {
    const { run, log } = await started();
    log.before = (call) => call === 'append' && never();
    const { backend } = run.write(MANY);
    const waits = [backend.drain(), backend.drain()].map((wait) =>
      expect(wait).rejects.toThrow(coded('CLOSED')),
    );
    await Promise.all([backend.close(), ...waits]);
    expect(backend.needsDrain).toBe(false);
  });

  it('rejects with a refusal that retries will not cure, and works once it is lifted', async () => {
    const { run, log } = await started();
    log.before = () => Promise.reject(new KeyGroupsError('INVALID', 'too large'));
    await expect(run.write(MANY).backend.drain()).rejects.toThrow(coded('INVALID', /too large/));
    expect(run.backend.needsDrain).toBe(true);
    log.before = () => {};
    await expect.poll(() => run.backend.needsDrain, PATIENCE).toBe(false);
  });

  it.each([
    ['fails', failing(Infinity)],
    ['hangs', (call: string) => call === 'append' && never()],
  ])('is UNAVAILABLE after 30 s of each wait if the changelog %s', async (_, before) => {
    const { run, log } = await started();
    vi.useFakeTimers({ toFake: ['setTimeout', 'clearTimeout', 'performance'] });
    onTestFinished(() => void vi.useRealTimers());
    log.before = before;
    run.write(MANY);
    for (let wait = 0; wait < 2; wait++) {
      const settled = vi.fn();
      void run.backend.drain().then(settled, settled);
      await vi.advanceTimersByTimeAsync(29_000);
      expect(settled).not.toHaveBeenCalled();
      await vi.advanceTimersByTimeAsync(2000);
      expect(settled).toHaveBeenCalledWith(coded('UNAVAILABLE', /no changes for 30 s/));
    }
  });

  it('keeps the process alive while it waits for a retry', async () => {
    const script = `
      import { fileChangelog, openBackend, openJob } from 'keygroups';
      const [store, dir, path] = process.argv.slice(1);
      let failures = 2;
      const connect = async (options) => {
        const real = await fileChangelog(path).connect(options);
        return { ...real, append: (...call) => failures-- > 0 ? Promise.reject(new Error('down')) : real.append(...call) };
      };
      await openJob({ store });
      const backend = await openBackend({ store, dir, changelog: { connect }, shards: 1, memoryBytes: 2 ** 20 });
      for (let key = 0; !backend.needsDrain; key++) backend.value('v').set(key, 'x'.repeat(200));
      await backend.drain();
      console.log(failures < 0);`;
    const ending = await runNode(['--input-type=module', '-e', script, tempDir(), tempDir(), tempDir()]);
    expect(ending).toEqual({ status: 0, stdout: 'true\n', stderr: '' });
  });
});

it('tries a failed truncation again at the next barrier', async () => {
  const rig = new Rig((await makeFileLog(1)).changelog);
  const truncate = vi.fn(() => Promise.reject(new Error('down')));
  const run = await rig.start({ changelog: altered(rig.changelog, () => ({ truncate })) });
  await run.snapshot();
  for (let round = 0; round < 32; round++) await run.light();
  const before = truncate.mock.calls.length;
  for (let round = 0; round < 30; round++) await run.light();
  expect(truncate.mock.calls.length).toBeGreaterThan(before + 1);
});

describe('light checkpoints in an outage', () => {
  it('of the log are bounded, aborted ones included', async () => {
    const { rig, run, log } = await started();
    let end!: () => void;
    const outage = new Promise<void>((resolve) => (end = resolve));
    log.before = () => outage;
    for (let a = 0; a < 256; a++) {
      const abort = new AbortController();
      const cut = run.write({ a }).backend.snapshot({ checkpointId: 1, light: true, signal: abort.signal });
      abort.abort(new Error('too long'));
      await expect(cut).rejects.toThrow('too long');
    }
    await expect(run.light()).rejects.toThrow(coded('UNAVAILABLE', /256 checkpoints are waiting/));
    end();
    await expect.poll(() => run.backend.stats().changelogPendingBytes, PATIENCE).toBe(0);
    await run.light();
    expect((await rig.peek()).values).toEqual({ a: 255 });
  });

  it('of the store are bounded', async () => {
    const rig = new Rig((await makeFileLog(1)).changelog);
    const real = directoryStore(rig.store);
    let end!: () => void;
    const outage = new Promise<void>((resolve) => (end = resolve));
    const run = await rig.start({
      store: { ...real, put: (...call) => outage.then(() => real.put(...call)) },
    });
    const abort = new AbortController();
    const snapshot = run.write({ a: 1 }).snapshot();
    const waiting = Promise.allSettled(
      Array.from({ length: 255 }, () =>
        run.job.checkpoint(run.backends, { light: true, signal: abort.signal }),
      ),
    );
    await expect(run.light()).rejects.toThrow(coded('UNAVAILABLE', /waiting to be committed/));
    abort.abort();
    end();
    await waiting;
    const { id } = await snapshot;
    expect((await run.light()).snapshotId).toBe(id);
  });
});

it('refuses the first light checkpoint of a backend without a changelog', async () => {
  const rig = new Rig((await makeFileLog(1)).changelog);
  for (const fromChangelog of [undefined, rig.changelog]) {
    const run = await rig.start({ changelog: undefined, fromChangelog });
    await expect(run.light()).rejects.toThrow(coded('INVALID', /no changelog/));
  }
  expect(await readCheckpoint(rig.store)).toBeUndefined();
});
