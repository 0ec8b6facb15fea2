import type { Cleanup } from '../base/task-group.js';
import type { LocalDirectory } from '../files/local-directory.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import type { Layout } from '../shards/layout.js';
import { restore } from '../shards/move.js';
import type { Meter, RestorePlan } from '../shards/report.js';
import { fromSource, planFor, type Target } from './target.js';

/** All that is known about a backend once its directory is locked. */
export interface Opening extends Target {
  readonly local: LocalDirectory;
  readonly layout: Layout;
  readonly meter: Meter;
  readonly cleanup: Cleanup;
}

export interface OpenShards {
  readonly plan: RestorePlan;
  readonly layout: Layout;
  readonly lazy: boolean;
  /** Closes them ahead of the clean-up stack, so that another snapshot can be opened in their place. */
  close(): Promise<void>;
}

/** Downloads and opens a snapshot's part of the range. Without a snapshot, the shards are empty. */
export async function openShards(
  opening: Opening,
  snapshot: CheckpointRecord | undefined,
): Promise<OpenShards> {
  const { layout, source: store } = opening;
  const plan = planFor(opening, snapshot);
  const request = {
    ...opening,
    store,
    checkpoint: snapshot,
    plan,
    lazy: opening.lazy ? opening.lazyOptions : undefined,
  };
  const lazy = await fromSource(opening, snapshot, () => restore(layout, request));
  const close = (): Promise<void> => {
    layout.install(layout.all, []);
    return layout.retired();
  };
  return { plan, layout, lazy, close };
}
