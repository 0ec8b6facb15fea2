/**
 * A durable, partitioned record of one operator's changes. `fileChangelog` and `kafkaChangelog` make one;
 * implement it for another system. Failures other than a `KeyGroupsError` reach the caller as `UNAVAILABLE`.
 */
export interface Changelog {
  /** Where the changelog is, for messages. */
  readonly location: string;

  /**
   * Each call makes a connection of its own, which the caller closes. A changelog that has no id yet takes `id`
   * for good; of callers that race, all see the same winner. Without `id`, nothing is written.
   */
  connect(options: { id?: string | undefined }): Promise<ChangelogConnection>;
}

/** Any number of connections may append at once: the changelog need not fence writers or drop duplicates. */
export interface ChangelogConnection {
  /** Undefined if the changelog has never been given one. */
  readonly id: string | undefined;
  readonly partitions: number;
  /** One `append` is given no more than this, counting 64 bytes extra for each record, or else one record. */
  readonly batchBytes: number;
  /** Undefined if no record is ever removed from the middle of the changelog. */
  readonly compaction?: ChangelogCompaction | undefined;

  /** What can be read now. All of it is durable, and any later append lands at or above `end`. */
  bounds(partition: number): Promise<OffsetSpan>;

  /**
   * Appends one or more records with no other between them, and resolves to their offsets once they are
   * durable. A call may also leave copies elsewhere, and one that rejects may still take effect, even later.
   */
  append(partition: number, records: readonly ChangelogRecord[]): Promise<OffsetSpan>;

  /**
   * The first records of a span that is not empty, in a batch of bounded size. Its ends are offsets that
   * `bounds`, `append` or `read` gave. Resolves to undefined if `span.start` is outside the changelog.
   */
  read(partition: number, span: OffsetSpan): Promise<ChangelogBatch | undefined>;

  /** Drops what is below `offset`. A changelog that bounds its own size leaves this out. */
  truncate?(partition: number, offset: number): Promise<void>;

  /** @internal Only a single partition with transactions has it, since only that can hold a runtime's commits. */
  readonly commitLog?:
    | {
        readonly id: string;
        /** Unlike `bounds`, it is never answered by a former leader that has fallen behind. */
        reaches(offset: number): Promise<boolean>;
        /** Fences a transactional id, and resolves to an offset above all that it has committed. */
        fence(producerId: string): Promise<number>;
      }
    | undefined;

  /** Releases every socket, file and timer. */
  close(): Promise<void>;
}

/** Offsets `[start, end)`, as safe integers. An offset may stand for any number of records, or none. */
export interface OffsetSpan {
  readonly start: number;
  readonly end: number;
}

export interface ChangelogRecord {
  /** It starts with its key group, as two bytes, big-endian. */
  readonly key: Uint8Array;
  /** Undefined is a tombstone. */
  readonly value: Uint8Array | undefined;
}

export interface ChangelogBatch {
  /** In order, each with when it was appended, in milliseconds since 1970. */
  readonly records: readonly (ChangelogRecord & { readonly timestamp: number })[];
  /** Where to read on: above the span's start, and not above its end. */
  readonly end: number;
  /** Whether compaction may have removed records between the span's start and `end`. */
  readonly compacted: boolean;
}

export interface ChangelogCompaction {
  /** A record younger than this is not removed, and removes no earlier one. */
  readonly lagMs: number;
  /** How long a tombstone stays after the records that it deletes are gone. */
  readonly tombstoneMs: number;
}

/** The options of `openBackend` that concern changelogs. */
export interface ChangelogOptions {
  /** Records every change, so that checkpoints can be `light`. One for each operator of a job. Open the job first. */
  changelog?: Changelog | undefined;
  /** The changelog of `from`, if that is not `changelog`. It is only read. */
  fromChangelog?: Changelog | undefined;
  /** With no checkpoint to restore, take what `changelog` holds as the state, instead of trimming it away. */
  adoptChangelog?: boolean | undefined;
  /** Instead of failing with INEXACT, replay what there is to the changelog's end. */
  bestEffort?: boolean | undefined;
}
