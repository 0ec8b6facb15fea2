// An unhandled rejection ends a process, so each program runs in one of its own.
import { expect, it } from 'vitest';
import { runNode } from '../../support/run-node.js';
import { tempDir } from '../../support/temp-dir.js';

/** Runs `body` beside a store with one checkpoint, and returns what it has put in `seen`. */
async function seenBy(body: string): Promise<string[]> {
  const program = `
    import { subscribe } from 'node:diagnostics_channel';
    import { openBackend, openJob, warm } from 'keygroups';
    const [store, dir, other] = ${JSON.stringify([tempDir(), tempDir(), tempDir()])};
    const job = await openJob({ store });
    const backend = await openBackend({ store, dir: other, shards: 1 });
    backend.value('v').set(1, 1);
    await job.checkpoint([backend]);

    const seen = new Set();
    subscribe('keygroups:background-error', ({ task, error }) => seen.add(task + ': ' + error.message));
    const rejects = async () => { throw new Error('oops'); };
    const codeOf = (call) => { try { call(); } catch (error) { seen.add(error.code); } };
    ${body}
    await Promise.all([backend.close(), job.close()]);
    console.log(JSON.stringify([...seen]));`;
  const { status, stdout, stderr } = await runNode(['--input-type=module', '-e', program]);
  expect({ status, stderr }).toEqual({ status: 0, stderr: '' });
  return JSON.parse(stdout);
}

it('reports an onProgress that rejects, and restores all the same', async () => {
  const seen = await seenBy(`
    await warm({ store, dir, onProgress: rejects });
    for (const lazy of [false, true]) {
      const restored = await openBackend({ store, dir, lazy, cleanStart: true, onProgress: rejects });
      await restored.ready();
      seen.add('got ' + restored.value('v').get(1));
      await restored.close();
    }`);
  expect(seen).toEqual([expect.stringMatching(/^call onProgress: .*oops/), 'got 1']);
});

it('reports a subscriber that throws or rejects, and tells the others', async () => {
  const seen = await seenBy(`
    subscribe('keygroups:commit', rejects);
    subscribe('keygroups:commit', () => { throw new Error('thrown'); });
    subscribe('keygroups:commit', (event, name) => seen.add(name));
    subscribe('keygroups:background-error', rejects);
    await job.checkpoint([backend]);`);
  expect(seen.sort()).toEqual(['call a subscriber: oops', 'call a subscriber: thrown', 'keygroups:commit']);
});

it.each([
  ['update', `codeOf(() => backend.value('v').update(1, rejects));`, 'INVALID'],
  [
    'encode',
    `codeOf(() => backend.value('c', { codec: { encode: rejects, decode: String } }).set(1, 1));`,
    'CODEC',
  ],
  [
    'now',
    `const timed = await openBackend({ store, dir, now: rejects });
     codeOf(() => timed.value('t', { ttlMs: 1 }).set(1, 1));
     await timed.close();`,
    'INVALID',
  ],
])('refuses an async %s, whose rejection harms nothing', async (_, body, code) => {
  expect(await seenBy(body)).toContain(code);
});

it('refuses an async list in a store, or a promise of a store, whose rejections harm nothing', async () => {
  const seen = await seenBy(`
    const { directoryStore } = await import('keygroups');
    for (const wrong of [{ ...directoryStore(store), list: rejects }, rejects])
      await openJob({ store: wrong === rejects ? rejects() : wrong }).catch((error) => seen.add(error.code));`);
  expect(seen).toEqual(['INVALID']);
});
