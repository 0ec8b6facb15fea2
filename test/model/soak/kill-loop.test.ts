import { expect, it } from 'vitest';
import { killLoop } from './kill-loop.js';

it('loses nothing and counts nothing twice over 9 kills at random points', async () => {
  const counts = await killLoop(1, 9);
  expect(counts.restoresChecked).toBeGreaterThan(1);
  for (const name of [
    'killsBeforeArrival',
    'commitsBeforeArrival',
    'arrivals',
    'rebuilds',
    'rescales',
  ] as const)
    expect(counts[name], name).toBeGreaterThan(0);
  expect(counts.eventsCounted).toBeGreaterThan(0);
});
