import * as v from 'valibot';
import { CheckedLater, integer, parseOptions, type Schemas } from '../../base/options.js';
import { checkInteger, MAX_INT32 } from '../../base/arguments.js';

export interface ClientOptions {
  /** How long a silent member keeps its partitions. Default 30,000. */
  sessionTimeoutMs?: number | undefined;
  /** Also how soon a member hears of a rebalance. Default: a tenth of `sessionTimeoutMs`. */
  heartbeatIntervalMs?: number | undefined;
  /** How long the group waits for this member's last checkpoints in a rebalance. Default 300,000. */
  rebalanceTimeoutMs?: number | undefined;
  /** Of one read. A record batch that is larger still arrives. Default 256 KiB. */
  maxBytesPerPartition?: number | undefined;
}

export interface Timing {
  readonly sessionTimeoutMs: number;
  readonly heartbeatIntervalMs: number;
  readonly rebalanceTimeoutMs: number;
}

export interface ClientSettings {
  readonly timing: Timing;
  readonly maxBytesPerPartition: number;
}

const CLIENT_OPTIONS = {
  sessionTimeoutMs: v.optional(integer(2, MAX_INT32), 30_000),
  heartbeatIntervalMs: CheckedLater,
  rebalanceTimeoutMs: v.optional(integer(1, MAX_INT32), 300_000),
  maxBytesPerPartition: v.optional(integer(1, MAX_INT32), 256 * 1024),
} satisfies Schemas<ClientOptions>;

/** `client` is the name of the function that takes the options. */
export function checkClientOptions(client: string, options: ClientOptions): ClientSettings {
  const { maxBytesPerPartition, ...timing } = parseOptions(
    `The options of ${client}`,
    options,
    CLIENT_OPTIONS,
  );
  const { sessionTimeoutMs, heartbeatIntervalMs: asked = Math.ceil(sessionTimeoutMs / 10) } = timing;
  const heartbeatIntervalMs = checkInteger('heartbeatIntervalMs', asked, 1, sessionTimeoutMs - 1);
  return { timing: { ...timing, heartbeatIntervalMs }, maxBytesPerPartition };
}
