import { describe, expect, it } from 'vitest';
import { makeFileLog, Rig } from '../../support/changelog/rig.js';
import { emptyBackend } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

const SLIDING = { ttlMs: 10, ttlRefresh: 'read' } as const;

describe("ttlRefresh: 'read'", () => {
  it('keeps what is read by key, and nothing else', async () => {
    let now = 0;
    const backend = await emptyBackend({ now: () => now });
    const value = backend.value('v', SLIDING);
    const map = backend.map('m', SLIDING);
    const list = backend.list('l', SLIDING);
    for (const key of ['read', 'unread']) {
      value.set(key, undefined);
      for (const field of [1, 2, 3, 4]) map.set(key, field, field);
      list.pushAll(key, [1, 2]);
    }
    for (now of [9, 18, 27]) {
      value.get('read');
      map.get('read', 1);
      const [last] = map.entries('read', { end: 4, reverse: true });
      expect([last, ...list.values('read')]).toEqual([[3, 3], 1, 2]);
      Array.from([...value.entries(), ...map.keys(), ...list.keys()]);
      await value.prefetch(['unread']);
    }
    now = 36;
    expect([...value.entries(), ...map.keys(), ...list.keys()]).toEqual([
      ['read', undefined],
      'read',
      'read',
    ]);
    expect(Array.from(backend.map('m').entries('read'), ([field]) => field)).toEqual([1, 3]);
    now = 37;
    expect([map.get('read', 1), ...list.values('read'), ...map.keys()]).toEqual([undefined]);
  });

  it('never brings a deadline closer', async () => {
    let now = 0;
    const backend = await emptyBackend({ now: () => now });
    backend.value('v').set('for ever', 1);
    backend.value('v', { ttlMs: 100 }).set('long', 1);
    const state = backend.value('v', SLIDING);
    for (now of [1, 99]) expect([state.get('for ever'), state.get('long')]).toEqual([1, 1]);
    now = 1000;
    expect([...state.entries()]).toEqual([['for ever', 1]]);
  });

  it('does not undo a write that was made after the iterator', async () => {
    let now = 0;
    const map = (await emptyBackend({ now: () => now })).map('m', SLIDING);
    for (const field of [1, 2]) map.set('k', field, 'old');
    const entries = map.entries('k');
    map.set('k', 1, 'new');
    map.delete('k', 2);
    now = 5;
    expect(Array.from(entries, ([, value]) => value)).toEqual(['old', 'old']);
    expect([...map.entries('k')]).toEqual([[1, 'new']]);
  });

  it('reaches the changelog', async () => {
    let now = 0;
    const rig = new Rig((await makeFileLog(1)).changelog);
    const run = await rig.start({ now: () => now });
    const state = run.backend.value('v', SLIDING);
    for (const key of ['read', 'unread']) state.set(key, 1);
    await run.snapshot();
    now = 9;
    state.get('read');
    await run.light();
    expect((await rig.peek({ now: () => 18 })).values).toEqual({ read: 1 });
  });

  it('is INVALID without ttlMs, as is another word', async () => {
    const backend = await emptyBackend();
    for (const options of [{ ttlRefresh: 'read' as const }, { ttlMs: 1, ttlRefresh: 'never' as never }])
      expect(() => backend.value('v', options)).toThrow(coded('INVALID', /ttlRefresh/));
  });
});
