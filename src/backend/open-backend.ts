import { publish } from '../base/diagnostics.js';
import { typed } from '../base/errors.js';
import { Meter } from '../restore/meter.js';
import { LocalBackend } from './backend.js';
import { closingOnFailure, inDirectory, openShards } from './open-shards.js';
import { openWithChangelog } from './open-with-changelog.js';
import { checkOptions, type Choice, choose, type Settings } from './prepare.js';
import type { Backend, BackendOptions } from './types.js';

/** Restores a range of a checkpoint into a local directory. It never writes to the store. */
export async function openBackend(options: BackendOptions): Promise<Backend> {
  const start = performance.now();
  const settings = checkOptions(options);
  const { dir, operator, signal } = settings;
  const meter = new Meter(options.onProgress);
  let choice: Choice | undefined;
  const report = (failure?: { error: unknown }): void => {
    const { bytesDownloaded, bytesReused } = meter;
    const durationMs = (meter.ms.total = performance.now() - start);
    const checkpointId = choice?.checkpoint?.id;
    publish('keygroups:restore', {
      dir,
      operator,
      checkpointId,
      durationMs,
      bytesDownloaded,
      bytesReused,
      ...failure,
    });
  };
  try {
    choice = await meter.time('plan', () => choose(options, settings));
    const backend = await restore(settings, choice, meter);
    report();
    return backend;
  } catch (cause) {
    const error = typed(cause, `restore into ${dir}`, signal);
    report({ error });
    throw error;
  }
}

async function restore(settings: Settings, choice: Choice, meter: Meter): Promise<Backend> {
  if (settings.changelog || settings.fromChangelog) return openWithChangelog(settings, choice, meter);
  return inDirectory(settings.dir, async (local) => {
    const open = await openShards(settings, choice, choice.checkpoint, local, meter);
    return closingOnFailure(open, async () => new LocalBackend(settings, choice, open, meter));
  });
}
