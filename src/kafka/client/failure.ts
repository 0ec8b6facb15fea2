import { type ErrorCode, isBug, KeyGroupsError, messageOf, typed } from '../../base/errors.js';

/** The error codes of Kafka's protocol that call for something other than a later try. */
export const CODES = {
  OFFSET_OUT_OF_RANGE: 1,
  CORRUPT_MESSAGE: 2,
  UNKNOWN_TOPIC_OR_PARTITION: 3,
  MESSAGE_TOO_LARGE: 10,
  OFFSET_METADATA_TOO_LARGE: 12,
  COORDINATOR_LOAD_IN_PROGRESS: 14,
  COORDINATOR_NOT_AVAILABLE: 15,
  NOT_COORDINATOR: 16,
  INVALID_TOPIC: 17,
  RECORD_LIST_TOO_LARGE: 18,
  NOT_ENOUGH_REPLICAS: 19,
  ILLEGAL_GENERATION: 22,
  INCONSISTENT_GROUP_PROTOCOL: 23,
  INVALID_GROUP_ID: 24,
  UNKNOWN_MEMBER_ID: 25,
  INVALID_SESSION_TIMEOUT: 26,
  REBALANCE_IN_PROGRESS: 27,
  TOPIC_AUTHORIZATION_FAILED: 29,
  GROUP_AUTHORIZATION_FAILED: 30,
  CLUSTER_AUTHORIZATION_FAILED: 31,
  INVALID_TIMESTAMP: 32,
  UNSUPPORTED_SASL_MECHANISM: 33,
  UNSUPPORTED_VERSION: 35,
  INVALID_PRODUCER_EPOCH: 47,
  INVALID_TRANSACTION_TIMEOUT: 50,
  CONCURRENT_TRANSACTIONS: 51,
  TRANSACTIONAL_ID_AUTHORIZATION_FAILED: 53,
  SASL_AUTHENTICATION_FAILED: 58,
  GROUP_MAX_SIZE_REACHED: 81,
  INVALID_RECORD: 87,
  UNSTABLE_OFFSET_COMMIT: 88,
  PRODUCER_FENCED: 90,
} as const;

export type Answer = keyof typeof CODES;

/** A broker answered with an error code. The socket is still good. */
export class BrokerError extends Error {
  override readonly name = 'BrokerError';
  readonly kafkaCode: number;

  /** `cause` is the library's own error, whose message explains the code. */
  constructor(kafkaCode: number, cause?: unknown) {
    const name = Object.entries(CODES).find(([, code]) => code === kafkaCode)?.[0];
    const answer = `the broker answered with ${name ?? `Kafka error code ${kafkaCode}`}`;
    super(cause ? `${answer} (${messageOf(cause)})` : answer, { cause });
    this.kafkaCode = kafkaCode;
  }
}

export function answered(error: unknown, ...answers: readonly Answer[]): boolean {
  return error instanceof BrokerError && answers.some((answer) => CODES[answer] === error.kafkaCode);
}

const MEANINGS: readonly [answers: Answer[], code: ErrorCode, remedy: string][] = [
  [
    ['INCONSISTENT_GROUP_PROTOCOL'],
    'INVALID',
    'its members read other topics, or belong to another program or to the first release of keygroups, so use another group or stop them all first (one that was killed counts until its session times out)',
  ],
  [
    [
      'TOPIC_AUTHORIZATION_FAILED',
      'GROUP_AUTHORIZATION_FAILED',
      'CLUSTER_AUTHORIZATION_FAILED',
      'TRANSACTIONAL_ID_AUTHORIZATION_FAILED',
      'UNSUPPORTED_SASL_MECHANISM',
      'SASL_AUTHENTICATION_FAILED',
      'INVALID_TOPIC',
      'INVALID_GROUP_ID',
      'INVALID_SESSION_TIMEOUT',
      'INVALID_TRANSACTION_TIMEOUT',
      'GROUP_MAX_SIZE_REACHED',
      'OFFSET_METADATA_TOO_LARGE',
    ],
    'INVALID',
    "check the client's settings and permissions",
  ],
  [
    ['MESSAGE_TOO_LARGE', 'RECORD_LIST_TOO_LARGE'],
    'INVALID',
    "a value is too large for the topic, so raise the topic's max.message.bytes, and retry",
  ],
  [
    ['INVALID_RECORD', 'INVALID_TIMESTAMP'],
    'INVALID',
    'a compacted topic takes no record without a key, and a topic may limit timestamps',
  ],
  [['INVALID_PRODUCER_EPOCH', 'PRODUCER_FENCED'], 'FENCED', 'a newer producer has taken over'],
  [['UNSUPPORTED_VERSION'], 'UNSUPPORTED', 'use Kafka 2.5 or later'],
];

/** Gives a failure a code. `doing` completes "Could not …". */
export function typedFailure(error: unknown, doing: string): unknown {
  if (error instanceof KeyGroupsError || isBug(error)) return typed(error, doing);
  const meaning = MEANINGS.find(([answers]) => answered(error, ...answers));
  const remedy = meaning?.[2] ?? 'check that the brokers can be reached, and retry later';
  const message = `Could not ${doing}: ${messageOf(error)}; ${remedy}`;
  return new KeyGroupsError(meaning?.[1] ?? 'UNAVAILABLE', message, { cause: error });
}
