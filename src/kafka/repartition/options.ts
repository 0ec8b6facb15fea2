import { checkFields, type Fields } from '../../base/options.js';
import {
  CONSUMER_OPTIONS,
  bytesOf,
  checkClient,
  checkGroup,
  checkTopics,
  type ConsumerOptions,
} from '../runtime/options.js';
import { checkOptional, checkSignal } from '../../base/arguments.js';
import { describe, invalid } from '../../base/errors.js';
import type { Key } from '../../index.js';
import type { KafkaClient } from '../client/types.js';
import { foreignClient } from '../client/foreign.js';
import { checkPartitioner, type PartitionOf } from '../partitioners.js';
import { PartitionStores } from '../runtime/partition-stores.js';

type Place = Pick<ConsumerOptions, 'topic' | 'topics' | 'store'>;

/** All but `to` and `messageKeyOf` are the stopped job's own options. */
export interface RepartitionOptions
  extends Place, Pick<ConsumerOptions, 'client' | 'group' | 'partitioner' | 'signal'> {
  /** A new store, and the topics that the job reads from now on. Default: the same ones, which have grown. */
  to: Place;
  /**
   * The key of the messages that a key of state belongs to, or null to leave it behind. Default: the key itself,
   * if it is a string or bytes.
   */
  messageKeyOf?: ((key: Key, state: string) => string | Uint8Array | null) | undefined;
}

export interface Side {
  readonly topics: readonly string[];
  readonly stores: PartitionStores;
}

export interface Settings {
  readonly client: KafkaClient;
  readonly group: string;
  readonly from: Side;
  readonly to: Side;
  readonly partitionOf: PartitionOf;
  readonly messageKeyOf: (key: Key, state: string) => Buffer | null;
  readonly signal: AbortSignal | undefined;
}

const FIELDS = { ...CONSUMER_OPTIONS, to: true, messageKeyOf: true } satisfies Fields<
  RepartitionOptions,
  unknown
>;
const PLACE_FIELDS: Fields<Place> = { topic: true, topics: true, store: true };

export function checkOptions(options: RepartitionOptions): Settings {
  checkFields('The options of repartition', options, FIELDS);
  const { client, group, store, messageKeyOf = itself, signal } = options;
  checkClient(client);
  checkGroup(group);
  checkOptional('messageKeyOf', messageKeyOf, 'function');
  const topics = checkTopics(options);
  const to = checkFields('to', options.to, PLACE_FIELDS);
  const toTopics = to.topic === undefined && to.topics === undefined ? topics : checkTopics(to);
  checkSignal(signal);
  return {
    client: foreignClient(client),
    group,
    from: { topics, stores: new PartitionStores(store, topics) },
    to: { topics: toTopics, stores: new PartitionStores(to.store, toTopics) },
    partitionOf: checkPartitioner(options.partitioner),
    messageKeyOf(key, state) {
      const messageKey = messageKeyOf(key, state);
      return messageKey === null ? null : bytesOf('The result of messageKeyOf', messageKey);
    },
    signal,
  };
}

function itself(key: Key, state: string): string | Uint8Array {
  if (typeof key === 'string' || key instanceof Uint8Array) return key;
  throw invalid(
    `The state ${describe(state)} has the key ${describe(key)}, which a producer could have written in several ways; pass messageKeyOf`,
  );
}
