import { setImmediate } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { Terminal } from '../../../src/cli/terminal.js';
import { intercept } from '../../support/intercepted-calls.js';

it('reads no further, even within one list, while stdout has not taken the last write', async () => {
  let writes = 0;
  intercept(process.stdout, 'write', () => (writes++, false));
  let read = 0;
  function* items(): Generator<string> {
    while (++read < 10_000) yield 'x'.repeat(1000);
  }
  const stop = new AbortController();
  const printed = new Terminal(stop.signal).write(items());
  for (let turn = 0; turn < 10; turn++) await setImmediate();

  expect(writes).toBe(1);
  expect(read).toBeLessThan(200);
  stop.abort();
  await expect(printed).rejects.toBe(stop.signal.reason);
});
