// What the parts of one assigned partition are given, and how they report.
import { type DiagnosticEvents, publish } from '../../base/diagnostics.js';
import { typed } from '../../base/errors.js';
import type { Task } from '../outage.js';
import type { Member } from './member.js';
import type { Settings } from './options.js';

/** Everything that work on one assigned partition needs. */
export interface Ownership {
  readonly settings: Settings;
  readonly member: Member;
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
