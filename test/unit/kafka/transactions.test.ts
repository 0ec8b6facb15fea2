import { expect, it } from 'vitest';
import type { Cluster } from '../../../src/kafka/client/cluster.js';
import { BrokerError, CODES } from '../../../src/kafka/client/failure.js';
import { BatchLimit, Transactions } from '../../../src/kafka/client/transactions.js';

it('takes one step down in batch size, however many producers are refused together', async () => {
  const refusing = {
    askCoordinator: async () => '',
    partitionCount: async () => 1,
    leaderOf: async () => ({ host: 'leader', port: 1 }),
    forgetLeader() {},
    brokers: { ask: () => Promise.reject(new BrokerError(CODES.MESSAGE_TOO_LARGE)) },
  } as unknown as Cluster;
  const limit = new BatchLimit();
  const before = limit.bytes;
  const record = { topic: 'out', key: null, value: Buffer.alloc(10) };
  const sends = [0, 1, 2, 3].map(async (partition) => {
    const { transactions } = await Transactions.open(refusing, { id: 'id', topic: 'in', partition }, limit);
    await expect(transactions.send([record, record], 'sent')).rejects.toThrow('smaller ones');
  });
  await Promise.all(sends);
  expect(limit.bytes).toBe(before / 4);
});
