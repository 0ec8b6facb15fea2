import { expect, it } from 'vitest';
import { Cleanup } from '../../../src/base/task-group.js';

it('runs each step once, newest first, and goes on after one that fails', async () => {
  const cleanup = new Cleanup();
  const ran: string[] = [];
  cleanup.defer(() => ran.push('lock'));
  cleanup.defer(() => Promise.reject(new Error('second failure')));
  const early = cleanup.defer(() => ran.push('early'));
  cleanup.defer(() => {
    ran.push('shards');
    throw new Error('first failure');
  });
  await early();
  await expect(cleanup.run()).rejects.toThrow('first failure');
  await cleanup.run();
  expect(ran).toEqual(['early', 'shards', 'lock']);
});
