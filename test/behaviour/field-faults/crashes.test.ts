// Faults after a SIGKILL that other engines shipped. Each test is named after the public report.
import { readdirSync } from 'node:fs';
import { expect, it } from 'vitest';
import { runCountingJob } from '../../support/counting-process.js';
import { bytesUnder, Rig } from '../../support/rig.js';

it('apache/spark#39897: only referenced objects remain after 20 kills in mid-upload', async () => {
  const rig = new Rig('directory');
  const place = { store: rig.raw.location, dir: rig.dir() };
  await runCountingJob({ ...place, checkpoints: 1 });
  const localBytes: number[] = [];
  const torn = () =>
    readdirSync(place.store, { recursive: true, encoding: 'utf8' }).filter((name) => name.endsWith('.tmp'));
  for (let kill = 0; kill < 20; kill++) {
    await runCountingJob({ ...place, checkpoints: 0, ending: 'hang in upload' });
    expect(torn()).not.toEqual([]);
    localBytes.push(bytesUnder(place.dir));
  }
  await runCountingJob({ ...place, checkpoints: 1 });
  expect([...(await rig.garbage()), ...torn()]).toEqual([]);
  // apache/flink#20249, for crashes.
  expect(Math.max(...localBytes.slice(10))).toBeLessThan(1.5 * Math.max(...localBytes.slice(0, 10)));
});

it('apache/kafka#22548: nothing counts twice when a kill follows a restore and a flush', async () => {
  const rig = new Rig();
  const place = { store: rig.dir(), dir: rig.dir() };
  await runCountingJob({ ...place, checkpoints: 1 });
  await runCountingJob({ ...place, checkpoints: 0, ending: 'flush and hang' });
  // The job checks every count against its offset as it restores.
  expect(await runCountingJob({ ...place, checkpoints: 1 })).toContainEqual({
    event: 'restored',
    offset: 301,
    bytesDownloaded: 0,
  });
  expect(await runCountingJob({ ...place, checkpoints: 0 })).toContainEqual({
    event: 'restored',
    offset: 602,
    bytesDownloaded: 0,
  });
});
