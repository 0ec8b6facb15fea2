import { Cleanup } from '../base/task-group.js';
import { publish } from '../base/diagnostics.js';
import { typed } from '../base/errors.js';
import { openWithChangelog } from '../changelog/open.js';
import { claimDirectory } from '../files/local-directory.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { Layout } from '../shards/layout.js';
import { prepareForLazy } from '../shards/remote/lazy-restore.js';
import { Meter } from '../shards/report.js';
import { LocalBackend } from './backend.js';
import { type Opening, type OpenShards, openShards } from './open-shards.js';
import { checkOptions } from './settings.js';
import { findTarget, type Target } from './target.js';
import type { Backend, BackendOptions } from './types.js';

/**
 * Restores a range of a checkpoint into a local directory. It never writes to the store.
 *
 * Whatever a step acquires, it puts on one clean-up stack. If a later step fails, the stack runs here.
 * Otherwise the backend takes it over, and runs it when it is closed.
 */
export async function openBackend(options: BackendOptions): Promise<Backend> {
  const start = performance.now();
  const settings = checkOptions(options);
  const { dir, operator, signal } = settings;
  const meter = new Meter(options.onProgress, settings.dir);
  const cleanup = new Cleanup();
  let target: Target | undefined;
  const report = (failure?: { error: unknown }): void => {
    const { bytesDownloaded, bytesReused } = meter;
    const durationMs = (meter.ms.total = performance.now() - start);
    const event = { dir, operator, checkpointId: target?.checkpoint?.id, durationMs };
    publish('keygroups:restore', { ...event, bytesDownloaded, bytesReused, ...failure });
  };
  try {
    // 1. Find the checkpoint and the range to restore.
    if (settings.lazy) prepareForLazy(settings.source);
    target = await meter.time('plan', () => findTarget(options, settings));

    // 2. Lock the directory.
    const local = await claimDirectory(dir);
    cleanup.defer(() => local.release());
    if (settings.cleanStart) await local.cache.prune();
    const layout = new Layout({ ...target, local });
    cleanup.defer(() => layout.close());

    // 3. Open the checkpoint's shards. A changelog picks the snapshot to open instead, and replays the rest.
    const opening: Opening = { ...target, local, layout, meter, cleanup };
    const { changelogs } = target;
    const open = (snapshot: CheckpointRecord | undefined): Promise<OpenShards> =>
      openShards(opening, snapshot);
    const { shards, changelog } = changelogs
      ? await openWithChangelog({ ...opening, ...changelogs }, open)
      : { shards: await open(target.checkpoint), changelog: undefined };

    // 4. Put state and snapshots on top.
    const backend = new LocalBackend(opening, shards, changelog);
    report();
    return backend;
  } catch (cause) {
    await cleanup.run().catch(() => {}); // The caller needs to hear why the open failed.
    const error = typed(cause, `restore into ${dir}`, signal);
    report({ error });
    throw error;
  }
}
