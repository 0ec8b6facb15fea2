import { setImmediate } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { gateway } from './gateway.js';
import { LazyRig, VALUES } from './support.js';

it('serves many keys of a small state from its files, with no request for a range', async () => {
  const rig = await LazyRig.filled();
  const ranged: string[] = [];
  const store = await gateway(rig.raw.location, ({ name, isRanged }) => isRanged && ranged.push(name) < 0);
  const backend = await rig.backend({ store, from: rig.checkpoint, lazy: true });
  await backend.ready(Object.keys(VALUES));
  expect(ranged).toEqual([]);
  expect(backend.stats()).toMatchObject({ shardsRemote: 0, blockingReads: 0 });
});

it('reads by range after all if the files do not come', async () => {
  const rig = await LazyRig.filled();
  const store = await gateway(
    rig.raw.location,
    ({ name, isRanged }) => !isRanged && name.endsWith('.sst') && 'never',
  );
  const backend = await rig.backend({ store, from: rig.checkpoint, lazy: true });
  await backend.ready(['key 1', 'key 2']);
  expect(backend.value('v').get('key 1')).toBe(VALUES['key 1']);
  expect(backend.stats()).toMatchObject({ shardsRemote: 2, blockingReads: 0 });
});

it('is CLOSED if the backend closes while it waits for the files', async () => {
  const rig = await LazyRig.filled();
  const store = await gateway(rig.raw.location, () => 'never');
  const backend = await rig.backend({ store, from: rig.checkpoint, lazy: true });
  const refused = expect(backend.value('v').prefetch(Object.keys(VALUES))).rejects.toMatchObject({
    code: 'CLOSED',
  });
  await setImmediate();
  await backend.close();
  await refused;
});
