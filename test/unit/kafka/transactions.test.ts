import { setImmediate as nextTurn } from 'node:timers/promises';
import { expect, it } from 'vitest';
import type { Cluster } from '../../../src/kafka/client/cluster.js';
import { BrokerError, CODES } from '../../../src/kafka/client/failures.js';
import { OutputLimits, Transactions } from '../../../src/kafka/client/transactions.js';

const newLimits = () => new OutputLimits(new AbortController().signal);

it('takes one step down in batch size, however many producers are refused together', async () => {
  const refusing = {
    askCoordinator: async () => '',
    partitionCount: async () => 1,
    leaderOf: async () => ({ host: 'leader', port: 1 }),
    forgetLeader() {},
    ask: () => nextTurn().then(() => Promise.reject(new BrokerError(CODES.MESSAGE_TOO_LARGE))),
  } as unknown as Cluster;
  const limits = newLimits();
  const before = limits.batchBytes;
  const record = { topic: 'out', key: null, value: Buffer.alloc(10) };
  const opening = [0, 1, 2, 3].map((partition) =>
    Transactions.open(refusing, { id: 'id', topic: 'in', partition }, limits),
  );
  const sends = (await Promise.all(opening)).map(({ transactions }) =>
    transactions.send([record, record], 'sent'),
  );
  await Promise.all(sends.map((send) => expect(send).rejects.toThrow('smaller ones')));
  expect(limits.batchBytes).toBe(before / 4);
});

it.each([
  [4, 0],
  [1, 5],
])('keeps %i transactions of 1 MiB open after a throttle of %i ms', async (expected, throttleMs) => {
  const limits = newLimits();
  limits.noteThrottle(throttleMs);
  let [open, most] = [0, 0];
  const transaction = async () => {
    most = Math.max(most, ++open);
    await nextTurn();
    open--;
  };
  await Promise.all(Array.from({ length: 24 }, () => limits.admit(2 ** 20, transaction)));
  expect(most).toBe(expected);
});
