// The error codes that brokers answer with, and what each means to a user.
import { type ErrorCode, isBug, KeyGroupsError, messageOf, typed } from '../../base/errors.js';

/** What the client asked for is against the broker's settings or permissions. */
const NOT_ALLOWED = {
  OFFSET_METADATA_TOO_LARGE: 12,
  INVALID_TOPIC: 17,
  INVALID_GROUP_ID: 24,
  INVALID_SESSION_TIMEOUT: 26,
  TOPIC_AUTHORIZATION_FAILED: 29,
  GROUP_AUTHORIZATION_FAILED: 30,
  CLUSTER_AUTHORIZATION_FAILED: 31,
  UNSUPPORTED_SASL_MECHANISM: 33,
  INVALID_REPLICATION_FACTOR: 38,
  INVALID_CONFIG: 40,
  POLICY_VIOLATION: 44,
  INVALID_TRANSACTION_TIMEOUT: 50,
  TRANSACTIONAL_ID_AUTHORIZATION_FAILED: 53,
  SASL_AUTHENTICATION_FAILED: 58,
  GROUP_MAX_SIZE_REACHED: 81,
} as const;

/** The error codes of Kafka's protocol that call for something other than a later try. */
export const CODES = {
  ...NOT_ALLOWED,
  UNKNOWN_SERVER_ERROR: -1,
  OFFSET_OUT_OF_RANGE: 1,
  CORRUPT_MESSAGE: 2,
  UNKNOWN_TOPIC_OR_PARTITION: 3,
  LEADER_NOT_AVAILABLE: 5,
  NOT_LEADER_OR_FOLLOWER: 6,
  MESSAGE_TOO_LARGE: 10,
  COORDINATOR_LOAD_IN_PROGRESS: 14,
  COORDINATOR_NOT_AVAILABLE: 15,
  NOT_COORDINATOR: 16,
  RECORD_LIST_TOO_LARGE: 18,
  NOT_ENOUGH_REPLICAS: 19,
  ILLEGAL_GENERATION: 22,
  INCONSISTENT_GROUP_PROTOCOL: 23,
  UNKNOWN_MEMBER_ID: 25,
  REBALANCE_IN_PROGRESS: 27,
  INVALID_TIMESTAMP: 32,
  UNSUPPORTED_VERSION: 35,
  TOPIC_ALREADY_EXISTS: 36,
  NOT_CONTROLLER: 41,
  INVALID_PRODUCER_EPOCH: 47,
  CONCURRENT_TRANSACTIONS: 51,
  OPERATION_NOT_ATTEMPTED: 55,
  OFFSET_NOT_AVAILABLE: 78,
  MEMBER_ID_REQUIRED: 79,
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
    'its members have another store or other topics, or run another program or an earlier release of keygroups. Give all members one store that they can all reach, and each job a group of its own; to change any of these, stop them all first (one that was killed counts until its session times out)',
  ],
  [Object.keys(NOT_ALLOWED) as Answer[], 'INVALID', "check the client's settings and permissions"],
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
