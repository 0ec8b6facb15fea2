import { expect, it } from 'vitest';
import { runNode } from '../../support/run-node.js';

it('reaches a subscriber who joins just after a garbage collection', async () => {
  const program = `
    import { subscribe } from 'node:diagnostics_channel';
    import { setTimeout } from 'node:timers/promises';
    import { publish } from './dist/src/base/diagnostics.js';
    publish('keygroups:stall', 'unheard');
    await setTimeout(10);
    gc();
    subscribe('keygroups:stall', (event) => console.log(event));
    await setTimeout(10);
    publish('keygroups:stall', 'heard');`;
  const ending = await runNode(['--expose-gc', '--input-type=module', '-e', program]);
  expect(ending).toEqual({ status: 0, stdout: 'heard\n', stderr: '' });
});
