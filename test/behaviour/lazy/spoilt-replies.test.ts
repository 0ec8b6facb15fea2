import { readdirSync } from 'node:fs';
import { join } from 'node:path';
import { expect, it } from 'vitest';
import { contentsOf } from '../../support/rig.js';
import { gateway } from './gateway.js';
import { LazyRig, VALUES } from './support.js';

it.each([
  ['blocks', false],
  ['tails', true],
])('takes from the whole files the %s that ranged replies keep spoiling', async (_, tails) => {
  const rig = await LazyRig.filled();
  let spoilt = 0;
  const store = await gateway(
    rig.raw.location,
    ({ isRanged, isTail }) => isRanged && isTail === tails && ++spoilt > 0,
  );
  const { backend, arrive } = await rig.held({ store, from: rig.checkpoint });
  await backend.ready(Object.keys(VALUES));
  expect(spoilt).toBeGreaterThan(0);
  await arrive();
  expect(contentsOf(backend)).toEqual(VALUES);
});

it('downloads an object again before it calls it damaged', async () => {
  const rig = await LazyRig.filled();
  const unspoilt = new Set(readdirSync(join(rig.raw.location, 'data')).map((name) => `data/${name}`));
  const objects = unspoilt.size;
  const store = await gateway(rig.raw.location, ({ name }) => unspoilt.delete(name));
  expect(await rig.restore(rig.checkpoint, { store })).toEqual(VALUES);
  expect(unspoilt.size).toBeLessThan(objects);
});
