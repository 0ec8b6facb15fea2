import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import type { DiagnosticEvents } from 'keygroups';
import { describe, expect, it, onTestFinished, vi } from 'vitest';
import { emptyBackend, noise, startCluster } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';
import { intercept } from '../../support/intercepted-calls.js';

function listen<Name extends keyof DiagnosticEvents>(name: Name): DiagnosticEvents[Name][] {
  const events: DiagnosticEvents[Name][] = [];
  const listener = (event: unknown): void => void events.push(event as DiagnosticEvents[Name]);
  subscribe(name, listener);
  onTestFinished(() => void unsubscribe(name, listener));
  return events;
}

describe('diagnostics channels', () => {
  it('report each snapshot, commit and restore', async () => {
    const cluster = await startCluster(1);
    const [snapshots, commits, restores] = [
      listen('keygroups:snapshot'),
      listen('keygroups:commit'),
      listen('keygroups:restore'),
    ];
    cluster.ownerOf(1).value('v').set(1, 1);
    const { id: checkpointId, bytes } = await cluster.checkpoint();
    await cluster.restart(1, { cleanStart: true });
    const common = { checkpointId, durationMs: expect.any(Number) };
    const backend = { ...common, dir: expect.stringMatching(/subtask-0$/), operator: 'default' };
    expect(snapshots).toEqual([{ ...backend, pauseMs: expect.any(Number), bytesUploaded: bytes }]);
    expect(commits).toEqual([{ ...common, store: cluster.store }]);
    expect(restores).toEqual([{ ...backend, bytesDownloaded: bytes, bytesReused: 0 }]);
  });

  it('report a snapshot or restore that failed', async () => {
    const cluster = await startCluster(1);
    const [snapshots, restores] = [listen('keygroups:snapshot'), listen('keygroups:restore')];
    const backend = cluster.ownerOf(1);
    backend.value('v').set(1, 1);
    const stop = new AbortController();
    const uploading = backend.snapshot({ checkpointId: 2e9, signal: stop.signal });
    stop.abort('mine');
    await expect(uploading).rejects.toBe('mine');
    expect(backend.stats()).toMatchObject({ snapshots: 0, snapshotsFailed: 1 });
    await expect(cluster.restart(1, { keyGroups: 5 })).rejects.toThrow(coded('INVALID', /128 key groups/));
    expect([snapshots, restores]).toMatchObject([[{ error: 'mine' }], [{ error: coded('INVALID') }]]);
  });

  it('report a write that held up the event loop', async () => {
    const backend = await emptyBackend();
    const stalls = listen('keygroups:stall');
    let now = 0;
    const endJumps = intercept(performance, 'now', () => (now += 60));
    backend.value('v').set(1, noise(1, 2 ** 21));
    endJumps();
    expect(backend.stats()).toMatchObject({ stalls: 1, stallMs: 60 });
    await vi.waitFor(() => expect(stalls).toMatchObject([{ durationMs: 60 }]));
  });

  it('report a failure of the expiry sweep', async () => {
    const errors = listen('keygroups:background-error');
    let time = 0;
    (await emptyBackend({ now: () => time })).value('v', { ttlMs: 1 }).set('key', 1);
    time = NaN;
    await vi.waitFor(
      () => expect(errors[0]).toMatchObject({ task: 'expire', error: coded('INVALID') }),
      60_000,
    );
  });
});

describe('stats', () => {
  it('count reads, writes and snapshots', async () => {
    const cluster = await startCluster(1);
    const backend = cluster.ownerOf(1);
    const state = backend.value('v');
    state.set(1, 1);
    state.delete(2);
    for (const key of [1, 2, 3, 3]) state.get(key);
    const { bytesUploaded } = await cluster.checkpoint();
    const stats = backend.stats();
    expect(stats).toMatchObject({
      shards: 2,
      reads: 4,
      cacheHits: 3,
      writes: 2,
      snapshots: 1,
      bytesUploaded,
      tableBytes: 0,
    });
    expect(Math.min(stats.memtableBytes, stats.lastPauseMs)).toBeGreaterThan(0);
  });
});
