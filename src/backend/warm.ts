import { typed } from '../base/errors.js';
import { inTaskGroup } from '../base/task-group.js';
import { claimDirectory } from '../files/local-directory.js';
import { findCheckpoint } from '../format/head.js';
import { Fetch } from '../shards/fetch.js';
import { filesToFetch } from '../shards/plan.js';
import { Meter } from '../shards/report.js';
import { checkOptions } from './settings.js';
import { findTarget, fromSource, planFor } from './target.js';
import type { BackendOptions } from './types.js';

/** Fetches into `dir` what `openBackend` would download. It disturbs no running job, and can be repeated. */
export async function warm(options: BackendOptions): Promise<void> {
  const settings = checkOptions(options);
  const { dir, source, signal, cleanStart } = settings;
  try {
    const target = await findTarget(options, settings);
    // A light checkpoint has no files, so fetch those of the snapshot that it builds on.
    const snapshotId = target.checkpoint?.snapshotId;
    const { checkpoint } =
      snapshotId === undefined ? target : await findCheckpoint(source, snapshotId, signal);
    const plan = planFor({ ...settings, ...target }, checkpoint);
    const files = checkpoint ? filesToFetch(checkpoint, plan.shards) : [];
    const meter = new Meter(options.onProgress);
    const local = await claimDirectory(dir);
    try {
      await fromSource(settings, checkpoint, () =>
        inTaskGroup(signal, (group) => new Fetch(source, local.cache, group, meter).start(files, cleanStart)),
      );
      // Opening a database syncs, and would wait behind gigabytes that the system is still writing back.
      await local.cache.sync(signal);
    } finally {
      await local.release();
    }
  } catch (error) {
    throw typed(error, `warm ${dir}`, signal);
  }
}
