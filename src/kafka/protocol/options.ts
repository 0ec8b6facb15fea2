import { checkInteger, checkObject, MAX_INT32 } from '../../base/arguments.js';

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

/** `client` is the name of the function that takes the options. */
export function checkClientOptions(client: string, options: ClientOptions): ClientSettings {
  const {
    sessionTimeoutMs = 30_000,
    rebalanceTimeoutMs = 300_000,
    maxBytesPerPartition = 256 * 1024,
    heartbeatIntervalMs,
  } = checkObject(`The options of ${client}`, options);
  return {
    timing: {
      sessionTimeoutMs: checkInteger('sessionTimeoutMs', sessionTimeoutMs, 2, MAX_INT32),
      heartbeatIntervalMs: checkInteger(
        'heartbeatIntervalMs',
        heartbeatIntervalMs ?? Math.ceil(sessionTimeoutMs / 10),
        1,
        sessionTimeoutMs - 1,
      ),
      rebalanceTimeoutMs: checkInteger('rebalanceTimeoutMs', rebalanceTimeoutMs, 1, MAX_INT32),
    },
    maxBytesPerPartition: checkInteger('maxBytesPerPartition', maxBytesPerPartition, 1, MAX_INT32),
  };
}
