import { foreign } from '../base/errors.js';
import type { KafkaClient } from './client.js';

/** The calls whose results have methods of their own: a connection, an assignment and a producer. */
const OPENERS: readonly PropertyKey[] = ['connect', 'join', 'producer'];

/** The same client, whose failures are never taken for bugs of keygroups, whatever their class. */
export function foreignClient(client: KafkaClient): KafkaClient {
  return withForeignCalls(client);
}

function withForeignCalls<T extends object>(object: T): T {
  // The target is a stand-in, because a Proxy may not replace the methods of a frozen object.
  return new Proxy({} as T, {
    get(_, name) {
      const member: unknown = Reflect.get(object, name);
      if (typeof member !== 'function') return member;
      return async (...args: unknown[]): Promise<unknown> => {
        try {
          const result: unknown = await Reflect.apply(member, object, args);
          return OPENERS.includes(name) ? withForeignCalls(result as object) : result;
        } catch (error) {
          throw foreign(error);
        }
      };
    },
  });
}
