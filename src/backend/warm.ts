import { typed } from '../base/errors.js';
import { claimDirectory } from '../files/local-directory.js';
import { findCheckpoint } from '../format/head.js';
import { prefetch } from '../shards/move.js';
import { Meter } from '../shards/report.js';
import { checkOptions } from './settings.js';
import { findTarget, fromSource, planFor } from './target.js';
import type { BackendOptions } from './types.js';

/** Fetches into `dir` what `openBackend` would download. It disturbs no running job, and can be repeated. */
export async function warm(options: BackendOptions): Promise<void> {
  const settings = checkOptions(options);
  const { dir, signal, cleanStart } = settings;
  try {
    const target = await findTarget(options, settings);
    const { source } = target;
    // A light checkpoint has no files, so fetch those of the snapshot that it builds on.
    const snapshotId = target.checkpoint?.snapshotId;
    const { checkpoint } =
      snapshotId === undefined ? target : await findCheckpoint(source, snapshotId, signal);
    const plan = planFor(target, checkpoint);
    const meter = new Meter(options.onProgress, settings.dir);
    const local = await claimDirectory(dir);
    try {
      if (cleanStart) await local.cache.prune();
      const request = { checkpoint, plan, store: source, meter, signal };
      await fromSource(target, checkpoint, () => prefetch(local.cache, request));
    } finally {
      await local.release();
    }
  } catch (error) {
    throw typed(error, `warm ${dir}`, signal);
  }
}
