import type { Random } from './random.js';

/** What stays the same throughout a history. */
export interface Variant {
  readonly retain: number;
  readonly shards: number;
  /** Rescales that cut across shards, and so need worker threads, which are slow to start. */
  readonly regrids: boolean;
  readonly bigWrites: boolean;
  /** 0 for no changelog. */
  readonly logPartitions: number;
  readonly localFaults: boolean;
}

/** The lowest bits of the seed switch the features on, so that a run of seeds has every mixture of them. */
export function variantOf(seed: number, random: Random): Variant {
  const [localFaults, changelog] = [(seed & 1) > 0, (seed & 2) > 0];
  const regrids = random.percent(2);
  return {
    retain: 1 + random.below(3),
    shards: regrids || random.percent(35) ? 2 : 1,
    regrids,
    bigWrites: random.percent(localFaults ? 60 : 15),
    logPartitions: changelog ? 1 + random.below(2) : 0,
    localFaults,
  };
}
