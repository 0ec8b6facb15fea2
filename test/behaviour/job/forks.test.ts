import { expect, it } from 'vitest';
import { memoryStore } from '../../support/memory-store.js';
import { contentsOf, failure, Rig, set } from '../../support/rig.js';

async function storeWith(a: string) {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  set(backend, { a });
  return { rig, checkpoint: await job.checkpoint([backend], { offsets: { events: a } }) };
}

it('goes on from its own checkpoint at every restart, with fromStore still in its options', async () => {
  const [savepoint, fork] = [await storeWith('0'), new Rig()];
  for (let run = 0; run < 3; run++) {
    const [job, backend] = [await fork.job(), await fork.backend({ fromStore: savepoint.rig.raw })];
    expect(contentsOf(backend)).toEqual({ a: String(run) });
    expect(backend.restored.checkpoint?.offsets).toEqual({ events: String(run) });
    set(backend, { a: String(run + 1) });
    await job.checkpoint([backend], { offsets: { events: String(run + 1) } });
  }
  const from = await (await fork.job()).latest();
  expect(await fork.restore(from, { fromStore: savepoint.rig.raw })).toEqual({ a: '3' });
  // The savepoint may have been deleted since.
  expect(await fork.restore(undefined, { fromStore: memoryStore() })).toEqual({ a: '3' });
});

it('refuses to go back to the savepoint, or to pass over a store that it did not begin with', async () => {
  const [savepoint, other, fork] = [await storeWith('seed'), await storeWith('other'), new Rig()];
  const fromStore = savepoint.rig.raw;
  await (await fork.job()).checkpoint([await fork.backend({ fromStore })]);
  const refused = failure('INVALID', 'only seeds an empty store');
  await expect(fork.backend({ fromStore, from: savepoint.checkpoint })).rejects.toMatchObject(refused);
  await expect(fork.backend({ fromStore: other.rig.raw })).rejects.toMatchObject(refused);
  await expect(other.rig.backend({ fromStore })).rejects.toMatchObject(refused);
  await fork.job({ operators: ['default', 'added'] });
  await expect(fork.backend({ fromStore, operator: 'added' })).rejects.toMatchObject(refused);
});

it('takes its own store as fromStore', async () => {
  const { rig, checkpoint } = await storeWith('own');
  expect(await rig.restore(checkpoint, { fromStore: rig.raw })).toEqual({ a: 'own' });
});
