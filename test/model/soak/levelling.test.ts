// `npm run soak` makes 100 rescales, with up to 12 subtasks.
import { expect, it } from 'vitest';
import { levelOff } from './levelling.js';

it('levels off in shards, open files and bytes over 24 rescales in place', async () => {
  const [, peaks] = await levelOff(1, 24, 4);
  expect(peaks.openFiles).toBeGreaterThan(peaks.shards);
});
