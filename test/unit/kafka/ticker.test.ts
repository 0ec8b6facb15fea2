import { getEventListeners } from 'node:events';
import { expect, it } from 'vitest';
import type { Inputs } from '../../../src/kafka/runtime/inputs.js';
import { Ticker } from '../../../src/kafka/runtime/processor.js';

it('leaves nothing on its signal from one tick to the next', async () => {
  const controller = new AbortController();
  const listeners: number[] = [];
  const survey = async () => {
    await Promise.resolve();
    if (listeners.push(getEventListeners(controller.signal, 'abort').length) === 3) controller.abort();
  };
  const ticker = new Ticker({ survey } as Inputs);
  await expect(ticker.run(1, () => ticker.done(), controller.signal)).rejects.toThrow('aborted');
  expect(listeners).toEqual([0, 0, 0]);
});
