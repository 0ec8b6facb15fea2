import { expect, it } from 'vitest';
import { dataOf, failure, fill, set } from '../../support/rig.js';
import { LazyRig, TIGHT, VALUES } from './support.js';

it('keeps the checkpoints before those that rest on files which have yet to be checked', async () => {
  const rig = await LazyRig.filled();
  const [first, writer] = [await rig.job(), await rig.backend(TIGHT)];
  await fill(writer, 'second');
  await writer.compact();
  const second = await first.checkpoint([writer]);
  const table = dataOf(second, 'sst').find((name) => !dataOf(rig.checkpoint).includes(name))!;
  await rig.write(table, (await rig.read(table)).fill(0, 100, 200));

  // A crash before the files arrive changes nothing: the next job knows which checkpoints are in doubt.
  const ids: number[] = [];
  for (let run = 0; run < 2; run++) {
    const [job, { backend, arrive }] = [await rig.job(), await rig.held()];
    for (let count = 0; count < 4; count++) ids.push((await job.checkpoint([backend])).id);
    await job.collect();
    if (run === 1) await expect(arrive()).rejects.toMatchObject(failure('CORRUPT'));
  }
  expect(await rig.retained()).toEqual([rig.checkpoint.id, second.id, ...ids.slice(-3)]);
  expect(await rig.restore(rig.checkpoint)).toEqual(VALUES);
});

it('retains no more than usual once the files have arrived', async () => {
  const rig = await LazyRig.filled();
  const [job, { backend, arrive }] = [await rig.job({ retain: 1 }), await rig.held()];
  set(backend, { a: '1' });
  const early = await job.checkpoint([backend]);
  expect(await rig.retained()).toEqual([rig.checkpoint.id, early.id]);
  await arrive();
  const late = await job.checkpoint([backend]);
  expect(await rig.retained()).toEqual([late.id]);
});
