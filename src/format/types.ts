// What users see of handles and checkpoints.
import type { KeyGroupRange } from './key-groups.js';

export type Json =
  null | boolean | number | string | readonly Json[] | { readonly [key: string]: Json | undefined };

/** Source positions, by source. They are strings, so that 2^63 survives. */
export type Offsets = Readonly<Record<string, string>>;

export type StateKind = 'value' | 'map' | 'list' | 'timers';

/**
 * One backend's snapshot. It has more fields, which are opaque; pass it on whole. It survives
 * `JSON.stringify` and `structuredClone`.
 */
export interface Handle {
  readonly checkpointId: number;
  readonly operator: string;
  /** Its key groups, sorted and joined, and their span. */
  readonly ranges: readonly KeyGroupRange[];
  readonly range: KeyGroupRange;
  readonly meta?: Json | undefined;
  /** The size of all the files that it refers to. */
  readonly bytes: number;
  /** How much of `bytes` this snapshot uploaded. The rest was in the store already. */
  readonly bytesUploaded: number;
}

export interface CheckpointSummary {
  readonly id: number;
  /** Milliseconds since 1970 on the job's clock. It is only for display. */
  readonly createdAt: number;
  /** The size of all the objects that it refers to. */
  readonly bytes: number;
  /** How much of `bytes` was uploaded for it. The rest is shared with earlier checkpoints. */
  readonly bytesUploaded: number;
  /**
   * Only a light checkpoint has this: the snapshot that its changelog is replayed over. That is a checkpoint
   * with offsets of its own, and is retained for as long as this one is.
   */
  readonly snapshotId?: number | undefined;
}

/**
 * Committed handles that cover each operator's key groups exactly once. It has more fields, which are
 * opaque; pass it on whole. It survives `JSON.stringify` and `structuredClone`.
 */
export interface Checkpoint extends CheckpointSummary {
  readonly keyGroups: number;
  readonly offsets: Offsets;
  readonly handles: readonly Handle[];
}
