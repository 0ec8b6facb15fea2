import type { Backend, CheckpointOptions } from '../backend/types.js';
import type { Checkpoint, Handle } from '../checkpoint/types.js';
import type { StoreLocation } from '../store/object-store.js';

/** `keyGroups`, `retain` and `operators` are stored with the job, and omitting one keeps its stored value. */
export interface JobOptions {
  store: StoreLocation;
  /** Default 128. Only a copy can have another: see `copyCheckpoint`. */
  keyGroups?: number | undefined;
  /** How many checkpoints are kept, up to 1,000, and as many snapshots if some are light. Default 3. */
  retain?: number | undefined;
  /** Default `['default']`. A new one starts empty; one that is left out is gone from the next checkpoint. */
  operators?: readonly string[] | undefined;
  /**
   * What to do if `operators` leaves out one that has state in the latest checkpoint. With `'fail'` the
   * opening is INVALID, which catches a renamed operator. It is not stored. Default `'drop'`.
   */
  onOperatorRemoved?: 'drop' | 'fail' | undefined;
  /** Aborts the opening. It has no effect on the job afterwards. */
  signal?: AbortSignal | undefined;
}

/** The one writer that numbers, commits and expires the checkpoints in a store. */
export interface Job extends AsyncDisposable {
  readonly keyGroups: number;
  latest(): Promise<Checkpoint | undefined>;
  /** For backends in other threads or processes: take an id, have each snapshot, commit the handles. */
  nextCheckpointId(): number;
  /** Safe to retry. */
  commit(handles: readonly Handle[]): Promise<Checkpoint>;
  /** For backends in this thread: all of that, then confirm. The cut is made before this returns. */
  checkpoint(backends: readonly Backend[], options?: CheckpointOptions): Promise<Checkpoint>;
  /** Deletes what no retained checkpoint needs, orphans included. Commits trigger it as well. */
  collect(): Promise<CollectReport>;
  /** Waits for commits in progress, and briefly for collection. */
  close(): Promise<void>;
}

export interface CollectReport {
  readonly objectsDeleted: number;
  readonly bytesDeleted: number;
}
