import assert from 'node:assert/strict';
import { readdirSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { Random } from '../simulation/random.js';
import { type CountingJob, runCountingJob } from '../../support/counting-process.js';
import { scratchDir } from '../../support/scratch-dir.js';

export interface KillCounts {
  kills: number;
  killsBeforeRestoreEnded: number;
  killsBeforeArrival: number;
  killsInRebuilds: number;
  killsInRescales: number;
  rescales: number;
  commitsBeforeArrival: number;
  arrivals: number;
  rebuilds: number;
  restoresChecked: number;
  commits: number;
  eventsCounted: number;
}

type Life = Partial<CountingJob> & { from?: string; after: number };

const MAX_EVENTS = 3000;

/** The lives take turns, so that a short run has a kill on each side of each kind of swap. */
function lifeOf(kill: number, random: Random): Life {
  const lives: Life[] = [
    { rescales: true, from: 'rescaled', after: random.below(60) },
    { rebuilds: true, from: 'rebuilt', after: random.below(40) },
    { arriveAfter: 1000, from: 'committed', after: random.below(30) },
    { rescales: true, from: 'rescaling', after: random.below(8) },
    { after: random.below(25) },
    { rebuilds: true, from: 'rebuilding', after: random.below(3) },
    { arriveAfter: 1, from: 'arrived', after: random.below(20) },
    { arriveAfter: random.below(3), from: 'arriving', after: random.below(10) },
    { arriveAfter: 0, rebuilds: true, rescales: true, after: random.below(200) },
    { from: 'committed', after: random.below(60) },
    { rescales: true, from: 'committed', after: random.below(12) },
    { arriveAfter: 1000, rescales: true, from: 'rescaled', after: random.below(60) },
  ];
  return lives[kill % lives.length]!;
}

/**
 * Kills a counting job again and again at a random point, on one store and mostly on the same local
 * directories. Each run checks every count against the offset that it restored.
 */
export async function killLoop(seed: number, kills: number): Promise<KillCounts> {
  const random = new Random(seed);
  const root = scratchDir();
  const place = { store: join(root, 'store'), dir: join(root, 'local') };
  const counts = {
    kills: 0,
    killsBeforeRestoreEnded: 0,
    killsBeforeArrival: 0,
    killsInRebuilds: 0,
    killsInRescales: 0,
    rescales: 0,
    commitsBeforeArrival: 0,
    arrivals: 0,
    rebuilds: 0,
    restoresChecked: 0,
    commits: 0,
    eventsCounted: 0,
  };
  let parallelism = 2;

  /** The kill comes `after` events past the first `from`, or past the start. */
  async function run({ from, after, ...more }: Life): Promise<void> {
    let start = from === undefined ? 0 : Infinity;
    const job = { ...place, parallelism: Math.max(parallelism, more.rescales ? 2 : 1), ...more };
    const events = await runCountingJob(job, ({ event }, index) => {
      if (event === from) start = Math.min(start, index);
      // A restore with nothing to fetch never says `arrived`.
      return index === start + after || index === MAX_EVENTS;
    });
    let [remote, rebuilding, rescaling] = [false, false, false];
    for (const { event, offset } of events) {
      if (event === 'remote' || event === 'arrived') remote = event === 'remote';
      if (event === 'rebuilding' || event === 'resting') rebuilding = event === 'rebuilding';
      if (event === 'rescaling' || event === 'rescaled') rescaling = event === 'rescaling';
      if (event === 'rescaled') counts.rescales++;
      if (event === 'arrived') counts.arrivals++;
      if (event === 'rebuilt') counts.rebuilds++;
      if (event === 'committed' && remote) counts.commitsBeforeArrival++;
      if (offset === undefined) continue;
      assert(
        offset >= counts.eventsCounted,
        `offset ${offset} is behind the committed ${counts.eventsCounted}`,
      );
      counts.eventsCounted = offset;
      counts[event === 'restored' ? 'restoresChecked' : 'commits']++;
    }
    if (remote) counts.killsBeforeArrival++;
    if (rescaling) counts.killsInRescales++;
    if (rebuilding) counts.killsInRebuilds++;
    if (!events.some(({ event }) => event === 'restored')) counts.killsBeforeRestoreEnded++;
  }

  try {
    for (; counts.kills < kills; counts.kills++) {
      if (random.percent(25)) parallelism = random.pick([1, 1, 2, 2, 3])!;
      if (random.percent(10)) await rm(place.dir, { recursive: true, force: true });
      await run(lifeOf(counts.kills, random));
    }
    await run({ checkpoints: 2, after: Infinity });
    assert.equal(readdirSync(join(place.store, 'heads')).length, 1, 'heads were left uncollected');
    assert(readdirSync(join(place.store, 'checkpoints')).length <= 2, 'checkpoints were left uncollected');
    return counts;
  } finally {
    await rm(root, { recursive: true });
  }
}
