import { describe, expect, it } from 'vitest';
import { emptyBackend } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

describe('update', () => {
  it('stores and returns the result, and may use other keys meanwhile', async () => {
    let now = 0;
    const state = (await emptyBackend({ now: () => now })).value<number>('v', { ttlMs: 10 });
    const count = (value = 0): number => (state.set('other', 100), value + 1);
    expect([state.update('k', count), state.update('k', count), state.get('k')]).toEqual([1, 2, 2]);
    now = 10;
    expect([state.update('k', count), state.get('other')]).toEqual([1, 100]);
  });

  it('stores nothing if the function throws, is asynchronous or is no function', async () => {
    const state = (await emptyBackend()).value('v');
    state.set('k', 1);
    expect(() => state.update('k', () => JSON.parse('{'))).toThrow(SyntaxError);
    expect(() => state.update('k', async () => 2)).toThrow(coded('INVALID', /promise/));
    expect(() => state.update('k', 2 as never)).toThrow(coded('INVALID', /function/));
    expect(state.get('k')).toBe(1);
  });
});
