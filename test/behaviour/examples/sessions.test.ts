import { expect, it } from 'vitest';
import { BATCH_CLICKS, clickAt, CLICKS, GAP_MS, LATENESS_MS } from '../../../examples/sessions/clicks.js';
import { runNode } from '../../support/run-node.js';

/** The totals by sorting each user's clicks, with no state and no timers. */
function plainTotals(): string {
  const timesByUser = new Map<number, number[]>();
  let [newest, watermark, clicks, sessions] = [0, 0, 0, 0];
  for (let offset = 0; offset < CLICKS; offset++) {
    if (offset % BATCH_CLICKS === 0) watermark = newest - LATENESS_MS;
    const { user, time } = clickAt(offset);
    newest = Math.max(newest, time);
    if (time > watermark) timesByUser.set(user, [...(timesByUser.get(user) ?? []), time]);
  }
  for (const times of timesByUser.values()) {
    times.sort((a, b) => a - b);
    clicks += times.length;
    sessions += times.filter((time, index) => time - (times[index - 1] ?? 0) > GAP_MS).length;
  }
  return `${sessions.toLocaleString('en-US')} sessions, ${clicks.toLocaleString('en-US')} clicks`;
}

it('finds the same sessions after a kill and a rescale as without', async () => {
  const { stdout, ...ending } = await runNode(['dist/examples/sessions/main.js']);
  expect(ending).toEqual({ status: 0, stderr: '' });
  expect(stdout).toMatch(/killed with SIGKILL.*resuming from checkpoint/s);
  expect(stdout).toContain(`OK: the sessions match those of an uninterrupted run (${plainTotals()})`);
});
