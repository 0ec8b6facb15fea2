import { KeyGroupsError } from '../../base/errors.js';
import { callUser } from '../../base/user-code.js';
import type { KafkaAssignment, KafkaBatch, KafkaBounds, KafkaClient, KafkaConnection } from './types.js';

type Names<T> = readonly (keyof T)[];

/** By call, the members that its result must have. */
const REQUIRED: Readonly<Record<PropertyKey, readonly string[]>> = {
  connect: [
    'join',
    'read',
    'bounds',
    'offsetAt',
    'append',
    'describe',
    'partitionCount',
    'topicId',
    'memberCount',
    'producer',
    'close',
  ] satisfies Names<KafkaConnection>,
  join: [
    'partitions',
    'partitionCount',
    'owners',
    'revoked',
    'lost',
    'heartbeat',
    'commit',
  ] satisfies Names<KafkaAssignment>,
  read: ['messages', 'nextOffset', 'end', 'highWatermark', 'leaderEpoch'] satisfies Names<KafkaBatch>,
  bounds: ['start', 'end', 'highWatermark'] satisfies Names<KafkaBounds>,
  producer: ['send'],
};

/** The calls whose results have methods of their own: a connection, an assignment and a producer. */
const OPENERS: readonly PropertyKey[] = ['connect', 'join', 'producer'];

/**
 * The same client, which is refused if it lacks a member, and whose failures are never taken for bugs of
 * keygroups, whatever their class.
 */
export function foreignClient(client: KafkaClient): KafkaClient {
  return withForeignCalls(client);
}

function withForeignCalls<T extends object>(object: T): T {
  // The target is a stand-in, because a Proxy may not replace the methods of a frozen object.
  return new Proxy({} as T, {
    get(_, name) {
      const member: unknown = Reflect.get(object, name);
      if (typeof member !== 'function') return member;
      return (...args: unknown[]): Promise<unknown> =>
        callUser(`call the KafkaClient's ${String(name)}`, undefined, async () => {
          const result = (await Reflect.apply(member, object, args)) as Record<string, unknown> | undefined;
          if (name === 'read' && !result) return undefined;
          const lacking = REQUIRED[name]?.filter((one) => result?.[one] === undefined) ?? [];
          if (lacking.length === 0) return OPENERS.includes(name) ? withForeignCalls(result!) : result;
          if (name === 'connect') await (result as Partial<KafkaConnection> | undefined)?.close?.();
          throw new KeyGroupsError(
            'UNSUPPORTED',
            `The result of this KafkaClient's ${String(name)} lacks ${lacking.join(', ')}; implement all that its type declares, or use platformaticClient or kafkajsClient`,
          );
        });
    },
  });
}
