import { type DiagnosticEvents, publish } from '../../base/diagnostics.js';
import { typed } from '../../base/errors.js';
import type { KafkaAssignment, KafkaConnection } from '../client/types.js';
import type { Task } from '../outage.js';
import type { InputPartitioners } from '../partitioners.js';
import type { Directory } from './query.js';
import type { Settings } from './options.js';
import type { OutputTopics } from './emit.js';
import type { Turns } from './processor.js';

/** What the partitions of one member share. */
export interface Membership {
  readonly settings: Settings;
  readonly connection: KafkaConnection;
  readonly turns: Turns;
  readonly outputs: OutputTopics;
  readonly partitioners: InputPartitioners;
  readonly directory: Directory;
  /** The latest. A partition may outlive several. */
  readonly assignment: KafkaAssignment;
  /** Whether partitions are closing because the member is, and not because they move. */
  readonly isStopping: boolean;
  /** Asks the broker whether the assignment holds. A partition that it has lost is told to stop first. */
  confirm(): Promise<void>;
}

/** Everything that work on one assigned partition needs. */
export interface Ownership {
  readonly settings: Settings;
  readonly member: Membership;
  readonly partition: number;
  /** As it was when the partition was assigned. */
  readonly partitionCount: number;
  /** `<topic>-<partition>`. */
  readonly name: string;
  readonly dir: string;
  /** This partition's share. */
  readonly memoryBytes: number;
}

export function taskOf({ settings, partition, name }: Ownership, verb: string, what: string = name): Task {
  const where = settings.stores.named(settings.topic, partition).location;
  return { doing: `${verb} ${what}`, where, outageTimeoutMs: settings.outageTimeoutMs };
}

/** Reports a failure that the consumer goes on from. */
export function tolerate({ doing, where }: Pick<Task, 'doing' | 'where'>, error: unknown): void {
  publish('keygroups:background-error', { task: doing, where, error: typed(error, doing) });
}

export function announce(
  { settings, partition }: Pick<Ownership, 'settings' | 'partition'>,
  event: DiagnosticEvents['keygroups:partition']['event'],
  offset?: bigint,
  topic: string = settings.topic,
): void {
  publish('keygroups:partition', {
    group: settings.group,
    topic,
    partition,
    dir: settings.dir,
    event,
    offset,
  });
}
