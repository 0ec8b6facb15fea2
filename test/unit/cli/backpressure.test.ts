import { setImmediate } from 'node:timers/promises';
import { expect, it } from 'vitest';
import { printEntries } from '../../../src/cli/commands/read.js';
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
  const printed = printEntries(
    new Terminal(stop.signal),
    { state: 's', partition: undefined },
    [{ key: 'k', value: items() }],
    'record',
  );
  for (let turn = 0; turn < 10; turn++) await setImmediate();

  expect(writes).toBe(1);
  expect(read).toBeLessThan(200);
  stop.abort();
  await expect(printed).rejects.toBe(stop.signal.reason);
});
