import { type DiagnosticEvents, publish } from '../../base/diagnostics.js';
import type { ObjectStore } from '../../store/object-store.js';
import type { KafkaAssignment, KafkaConnection } from '../client.js';
import type { Settings } from './options.js';
import type { Task } from '../outage.js';
import type { Turns } from './turns.js';

/** Everything that work on one assigned partition needs. */
export interface Ownership {
  readonly settings: Settings;
  readonly connection: KafkaConnection;
  readonly assignment: KafkaAssignment;
  readonly turns: Turns;
  readonly partition: number;
  /** `<topic>-<partition>`. */
  readonly name: string;
  readonly store: ObjectStore;
  readonly dir: string;
  /** This partition's share. */
  readonly memoryBytes: number;
}

export function taskOf({ settings, store, name }: Ownership, verb: string): Task {
  return { doing: `${verb} ${name}`, where: store.location, outageTimeoutMs: settings.outageTimeoutMs };
}

export function announce(
  { settings, partition }: Pick<Ownership, 'settings' | 'partition'>,
  event: DiagnosticEvents['keygroups:partition']['event'],
  offset?: bigint,
): void {
  const { group, topic, dir } = settings;
  publish('keygroups:partition', { group, topic, partition, dir, event, offset });
}
