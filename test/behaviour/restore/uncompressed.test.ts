import { expect, it } from 'vitest';
import { interceptRocksDB } from '../../support/intercepted-calls.js';
import { type Contents, contentsOf, Rig, rows, set } from '../../support/rig.js';

it('restores tables that an earlier release wrote without compression, and compacts them', async () => {
  const rig = new Rig('directory');
  const job = await rig.job();
  const settings = { store: rig.raw, memoryBytes: 2 ** 20 };
  const end = interceptRocksDB('db_open', (real, db, options, done) =>
    real(db, { ...options, compression: false }, done),
  );
  const first = await rig.backend(settings).finally(end);
  const written: Contents = {};
  for (let round = 0; !JSON.stringify(await job.checkpoint([first])).includes('"level":6'); round++) {
    Object.assign(written, set(first, rows(400, 0, 400 * round)));
    await first.drain();
  }
  const before = (await job.latest())!;

  expect(await rig.restore(before, { lazy: true })).toEqual(written);
  const second = await rig.backend(settings);
  expect(contentsOf(second)).toEqual(written);
  await second.compact();
  expect((await job.checkpoint([second])).bytes).toBeLessThan(0.7 * before.bytes);
});
