import { expect, it } from 'vitest';
import { rows } from '../../support/rig.js';
import { gateway } from './gateway.js';
import { LazyRig } from './support.js';

it('reads ahead in each of several scans that go through one table at once', async () => {
  const rig = new LazyRig('directory');
  const job = await rig.job();
  const writer = await rig.backend({ shards: 1 });
  const keys = Object.keys(rows(16));
  for (const key of keys) writer.list('l').pushAll(key, Object.values(rows(300, key)));
  await writer.compact();
  const from = await job.checkpoint([writer]);

  let requests = 0;
  const store = await gateway(rig.raw.location, ({ isRanged }) => (isRanged && requests++, false));
  const { backend } = await rig.held({ store, from, shards: 1 });
  await backend.ready(keys);
  expect(keys.map((key) => [...backend.list('l').values(key)].length)).toEqual(keys.map(() => 300));
  expect(requests).toBeGreaterThan(keys.length);
  expect(requests).toBeLessThan(5 * keys.length); // Each list has 37 blocks.
});
