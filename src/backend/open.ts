import { typed } from '../base/errors.js';
import { Cleanup } from '../base/task-group.js';
import { assertThreadsCanStart } from '../base/worker-pool.js';
import { connectWriter } from '../changelog/open.js';
import { claimDirectory, type LocalDirectory } from '../files/local-directory.js';
import { groupsIn } from '../format/key-groups.js';
import { Layout } from '../shards/layout.js';
import { prefetch } from '../shards/move.js';
import { prepareForLazy } from '../shards/remote/lazy-restore.js';
import { Meter } from '../shards/report.js';
import { LocalBackend } from './backend.js';
import { publishRestore, restoreTarget, withStoredPieces } from './restore.js';
import { checkOptions, findTarget, followingLatest, type Target } from './target.js';
import type { Backend, BackendOptions } from './types.js';

/** Restores key groups of a checkpoint into a local directory. It never writes to the store. */
export async function openBackend(options: BackendOptions): Promise<Backend> {
  const settings = checkOptions(options);
  const { dir, signal } = settings;
  const meter = new Meter(settings.onProgress, dir);
  let checkpointId: number | undefined;
  try {
    assertThreadsCanStart();
    if (settings.lazy) prepareForLazy(settings.source);
    const find = (): Promise<Target> => meter.time('plan', () => findTarget(options, settings));
    const backend = await followingLatest(find, (target) => {
      checkpointId = target.checkpoint?.id;
      return open(target, meter);
    });
    publishRestore(settings, checkpointId, meter);
    return backend;
  } catch (cause) {
    const error = typed(cause, `restore into ${dir}`, signal);
    publishRestore(settings, checkpointId, meter, { error });
    throw error;
  }
}

/**
 * Whatever a step acquires, it puts on one clean-up stack. If a later step fails, the stack runs here.
 * Otherwise the backend takes it over, and runs it when it is closed.
 */
async function open(target: Target, meter: Meter): Promise<Backend> {
  const { changelogs } = target;
  const cleanup = new Cleanup();
  try {
    // 1. Lock the directory, and begin with an empty layout.
    const layout = new Layout({ ...target, local: await claim(target, cleanup) });
    cleanup.defer(() => layout.close());
    const writer =
      changelogs?.changelog &&
      (await connectWriter(changelogs.changelog, { ...target, ...changelogs, layout }, cleanup));

    // 2. Move the key groups in.
    layout.plannedGroups = groupsIn(target.ranges);
    const restored = await restoreTarget(layout, writer, target, meter);

    // 3. Put state and snapshots on top.
    return new LocalBackend({ target, layout, writer, restored, meter, cleanup });
  } catch (error) {
    await cleanup.run().catch(() => {}); // The caller needs to hear why the open failed.
    throw error;
  }
}

/** Fetches into `dir` what `openBackend` would download. It disturbs no running job, and can be repeated. */
export async function warm(options: BackendOptions): Promise<void> {
  const settings = checkOptions(options);
  const { dir, signal, onProgress } = settings;
  const cleanup = new Cleanup();
  let local: LocalDirectory | undefined;
  try {
    await followingLatest(
      () => findTarget(options, settings),
      async (target) => {
        const { cache } = (local ??= await claim(target, cleanup));
        await withStoredPieces(target, new Meter(onProgress, dir), (pieces) => prefetch(cache, pieces));
      },
    ).finally(() => cleanup.run());
  } catch (error) {
    throw typed(error, `warm ${dir}`, signal);
  }
}

async function claim({ dir, cleanStart }: Target, cleanup: Cleanup): Promise<LocalDirectory> {
  const local = await claimDirectory(dir, cleanup);
  if (cleanStart) await local.cache.prune();
  return local;
}
