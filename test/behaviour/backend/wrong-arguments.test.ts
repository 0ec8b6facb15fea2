import { expect, it } from 'vitest';
import { runNode } from '../../support/run-node.js';
import { tempDir } from '../../support/temp-dir.js';

it('answers wrong arguments to any function with INVALID', async () => {
  expect(await runNode(['test/behaviour/backend/wrong-arguments.js', tempDir()])).toEqual({
    status: 0,
    stdout: expect.stringMatching(/^\d{4} refused\n$/),
    stderr: '',
  });
});
