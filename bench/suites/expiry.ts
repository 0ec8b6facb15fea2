// How soon the background sweep deletes expired rows under light traffic, and how long it holds the event
// loop, with one state and among thousands. The rows are restored, so the sweep knows nothing of them.
import { mkdtempSync } from 'node:fs';
import { join } from 'node:path';
import { monitorEventLoopDelay } from 'node:perf_hooks';
import { setTimeout } from 'node:timers/promises';
import { openBackend, openJob } from 'keygroups';
import { progress } from '../measure.js';
import type { Row } from '../table.js';
import { keyOf, valueOf } from '../workload.js';

const TTL_MS = 1000;
const TRAFFIC_INTERVAL_MS = 10;

export interface ExpiryFlags {
  readonly keys: number;
  readonly states: number;
  readonly valueBytes: number;
}

export async function benchExpiry(flags: ExpiryFlags, scratch: string): Promise<Row[]> {
  const rows: Row[] = [];
  for (const states of new Set([1, flags.states])) {
    progress(`${flags.keys.toLocaleString('en-US')} expired rows, ${states} states`);
    rows.push(await measureSweep({ ...flags, states }, mkdtempSync(join(scratch, 'expiry-'))));
  }
  return rows;
}

async function measureSweep({ keys, states, valueBytes }: ExpiryFlags, dir: string): Promise<Row> {
  const store = join(dir, 'checkpoints');
  // The state that expires comes last, so the sweep has to find it.
  const names = Array.from({ length: states }, (_, index) =>
    index < states - 1 ? `idle-${index}` : 'tokens',
  );
  const job = await openJob({ store });
  const writer = await openBackend({ store, dir, now: () => 0 });
  for (const name of names.slice(0, -1)) writer.value(name, { ttlMs: 10 * TTL_MS }).set('key', 0);
  const tokens = writer.value('tokens', { ttlMs: TTL_MS });
  for (let index = 0; index < keys; index++)
    tokens.set(keyOf(index), valueOf({ keys, valueBytes }, index, 0));
  await job.checkpoint([writer]);
  await Promise.all([writer.close(), job.close()]);

  const backend = await openBackend({ store, dir, now: () => TTL_MS });
  for (const name of names) backend.value(name);
  const delay = monitorEventLoopDelay({ resolution: 1 });
  delay.enable();
  const start = performance.now();
  for (let write = 0; backend.stats().keysExpired < keys; write++) {
    backend.value('traffic').set(write % 100, write);
    await setTimeout(TRAFFIC_INTERVAL_MS);
  }
  const seconds = (performance.now() - start) / 1000;
  delay.disable();
  await backend.close();
  return {
    states,
    'expired MB': (keys * valueBytes) / 1e6,
    'seconds to delete': seconds,
    'longest event-loop delay, ms': delay.max / 1e6,
  };
}
