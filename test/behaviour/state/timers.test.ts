import { describe, expect, it } from 'vitest';
import { emptyBackend } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

describe('timers', () => {
  it.each([1, 128])(
    'fire in time order over %i key groups, with more than memory holds',
    async (keyGroups) => {
      const timers = (await emptyBackend({ keyGroups })).timers<number>('t');
      const count = 40_000;
      for (let index = 0; index < count; index++) {
        if (index === 100) timers.peek(); // From here on, each new timer also meets those in memory.
        timers.set(index % 500, ((index * 7919) % count) - 1000);
      }
      const times = Array.from(timers.due(Infinity), ({ time }) => time);
      expect(times).toHaveLength(count);
      expect(times.findIndex((time, index) => time !== index - 1000)).toBe(-1);
      expect(timers.peek()).toBeUndefined();
    },
  );

  it('are one per key and time, shared by all who open the name, and due at their time', async () => {
    const backend = await emptyBackend();
    const [timers, again] = [backend.timers('t'), backend.timers('t')];
    timers.set('a', 5);
    expect([...timers.due(4.5)]).toEqual([]);
    again.set('a', 5);
    again.set('a', Number.MIN_SAFE_INTEGER);
    timers.set('a', Number.MAX_SAFE_INTEGER);
    expect(Array.from(timers.due(5), ({ time }) => time)).toEqual([Number.MIN_SAFE_INTEGER, 5]);
    expect(again.peek()).toEqual({ key: 'a', time: Number.MAX_SAFE_INTEGER });
  });

  it('that are set or deleted during due are seen by it', async () => {
    const timers = (await emptyBackend()).timers('t');
    for (const time of [10, 20, 30]) timers.set('a', time);
    const fired: number[] = [];
    for (const { time } of timers.due(30)) {
      fired.push(time);
      if (time !== 10) continue;
      timers.delete('a', 20);
      for (const next of [5, 25, 31]) timers.set('b', next);
    }
    expect(fired).toEqual([10, 5, 25, 30]);
  });

  it('that a broken-off due did not yield are kept', async () => {
    const timers = (await emptyBackend()).timers('t');
    for (const time of [1, 2]) timers.set('a', time);
    const [first] = timers.due(Infinity);
    expect([first?.time, timers.peek()?.time]).toEqual([1, 2]);
  });

  it('refuse a time that is not a safe integer', async () => {
    const timers = (await emptyBackend()).timers('t');
    for (const time of [0.5, NaN, Infinity, 2 ** 53])
      expect(() => timers.set('a', time)).toThrow(coded('INVALID', /safe integer/));
    expect(() => timers.due(NaN)).toThrow(coded('INVALID'));
  });
});

it('lists timers without firing any', async () => {
  const timers = (await emptyBackend({ keyGroups: 1 })).timers('t');
  for (const time of [3, -1, 2]) timers.set(`key ${time}`, time);
  const listed = [...timers.entries()];
  expect(listed).toEqual([-1, 2, 3].map((time) => ({ key: `key ${time}`, time })));
  expect([...timers.due(Infinity)]).toEqual(listed);
});
