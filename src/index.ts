export { openBackend, warm } from './backend/open.js';
export type {
  Backend,
  BackendOptions,
  BackendStats,
  CheckpointOptions,
  PrepareOptions,
  RescaleOptions,
  SnapshotOptions,
} from './backend/types.js';
export { fileChangelog, type FileChangelogOptions } from './changelog/file-changelog.js';
export type {
  Changelog,
  ChangelogBatch,
  ChangelogCompaction,
  ChangelogConnection,
  ChangelogRecord,
  OffsetSpan,
} from './changelog/types.js';
export { assignmentOf } from './format/checkpoint.js';
export { listCheckpoints, readCheckpoint } from './format/head.js';
export type { Checkpoint, CheckpointSummary, Handle, Json, Offsets, StateKind } from './format/types.js';
export type { DiagnosticEvents } from './base/diagnostics.js';
export { type ErrorCode, KeyGroupsError } from './base/errors.js';
export { copyCheckpoint, type CopyOptions } from './admin/copy.js';
export { openJob } from './job/job.js';
export type { CollectReport } from './job/collector.js';
export type { Job, JobOptions } from './job/job.js';
export { assign, type Assignment, type AssignOptions, rangesOf, subtaskOf } from './format/assignment.js';
export { type Key, keyGroupOf, type KeyGroupRange, rangeOf, type Ranges } from './format/key-groups.js';
export { planRestore } from './shards/plan.js';
export type {
  ChangelogReport,
  PlannedSource,
  PlanOptions,
  Progress,
  RestorePlan,
  RestoreReport,
  ShardPlan,
} from './shards/report.js';
export type { Codec, ListState, MapState, StateOptions, Timers, ValueState } from './state/types.js';
export { directoryStore } from './store/directory-store.js';
export type {
  GetOptions,
  ObjectStore,
  PutOptions,
  StoreCallOptions,
  StoredObject,
  StoreLocation,
} from './store/object-store.js';
export type { S3StoreOptions } from './store/s3/client.js';
export { s3Store } from './store/s3/s3-store.js';
