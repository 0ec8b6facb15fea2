import type { Random } from './random.js';

/** What stays the same throughout a history. */
export interface Variant {
  readonly retain: number;
  readonly shards: number;
  /** Rescales that cut across shards, and so need worker threads and leave pieces to be joined. */
  readonly regrids: boolean;
  readonly bigWrites: boolean;
  /** 0 for no changelog. */
  readonly logPartitions: number;
  readonly localFaults: boolean;
  readonly rebuilds: boolean;
  readonly lazy: boolean;
  /** Whether the store loses an object now and then. */
  readonly losesObjects: boolean;
  /** Whether backends own scattered key groups, or none, and are rescaled in place. */
  readonly rescales: boolean;
}

/** The lowest bits of the seed switch the features on, so that a run of seeds has every mixture of them. */
export function variantOf(seed: number, random: Random): Variant {
  const bit = (index: number): boolean => ((seed >> index) & 1) > 0;
  const [localFaults, changelog, rebuilds, lazy] = [bit(0), bit(1), bit(2), bit(3)];
  const regrids = random.percent(rebuilds ? 25 : 2);
  return {
    retain: 1 + random.below(3),
    shards: regrids || random.percent(35) ? 2 : 1,
    regrids,
    bigWrites: random.percent(localFaults || lazy ? 60 : 15),
    logPartitions: changelog ? 1 + random.below(2) : 0,
    localFaults,
    rebuilds,
    lazy,
    losesObjects: seed % 3 === 0,
    rescales: seed % 5 === 0 || seed % 5 === 2,
  };
}
