import { type ErrorCode, KeyGroupsError, messageOf } from '../../base/errors.js';

interface KafkajsError {
  name?: string;
  /** The protocol's name for a broker's error code. */
  type?: string;
  cause?: unknown;
}

const MISCONFIGURED =
  /AUTHORIZATION_FAILED|SASL_?(AUTHENTICATION|MECHANISM)|^INVALID_(TOPIC|GROUP|SESSION)|^INCONSISTENT_GROUP|^GROUP_MAX_SIZE/i;

/** The protocol's name for an error, or else its class's, from beneath the wrappers of kafkajs's retries. */
export function kindOf(error: unknown): string {
  const { name, type, cause } = (error ?? {}) as KafkajsError;
  return type ?? (cause ? kindOf(cause) : (name ?? ''));
}

/** Gives a kafkajs failure a code. `doing` completes "Could not …". */
export function typedFailure(error: unknown, doing: string): KeyGroupsError {
  if (error instanceof KeyGroupsError) return error;
  const [code, remedy] = classify(kindOf(error));
  return new KeyGroupsError(code, `Could not ${doing}: ${messageOf(error)}; ${remedy}`, { cause: error });
}

function classify(kind: string): [ErrorCode, remedy: string] {
  if (kind === 'UNKNOWN_TOPIC_OR_PARTITION') return ['NOT_FOUND', 'check the name, or create the topic'];
  if (MISCONFIGURED.test(kind)) return ['INVALID', "check the client's settings and permissions"];
  return ['UNAVAILABLE', 'check that the brokers can be reached, and retry later'];
}
