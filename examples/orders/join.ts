// Says of each order whether it was paid within a minute. Both topics are keyed by the order's id.
import kafkajs from 'kafkajs';
import { kafkajsClient, startConsumer } from 'keygroups/kafka';
import { serveStatus } from './status.js';

const [broker, store, dir] = process.argv.slice(2) as [string, string, string];
const [PAY_WITHIN_MS, MAX_PRODUCER_DELAY_MS] = [60_000, 3_600_000];
const stopping = new AbortController();
process.once('SIGTERM', () => stopping.abort());

const consumer = startConsumer({
  client: kafkajsClient(new kafkajs.Kafka({ brokers: [broker], logLevel: 0 }), { sessionTimeoutMs: 4000 }),
  group: 'order-checker',
  topics: ['orders', 'payments'],
  store,
  dir,
  signal: stopping.signal,
  checkpointIntervalMs: 500,
  changelog: process.argv.includes('--changelog'),
  handler({ topic, key, timestamp }, backend, { emit }) {
    const [id, seen] = [String(key), backend.value<Record<string, number>>('seen', { ttlMs: 86_400_000 })];
    const { orders, payments } = seen.update(id, (times) => ({ ...times, [topic]: timestamp }));
    if (topic === 'orders') backend.timers('deadlines').set(id, timestamp + PAY_WITHIN_MS);
    if (!orders || !payments || payments >= orders + PAY_WITHIN_MS) return;
    emit({ topic: 'results', key: id, value: 'paid' });
    seen.delete(id);
    backend.timers('deadlines').delete(id, orders + PAY_WITHIN_MS);
  },
  onTick(backend, { caughtUp, streamTime, emit }) {
    // Time is that of the messages. Only when there are none left does the clock move it on.
    const now = caughtUp ? Math.max(streamTime, Date.now() - MAX_PRODUCER_DELAY_MS) : streamTime;
    for (const { key } of backend.timers<string>('deadlines').due(now)) {
      emit({ topic: 'results', key, value: 'unpaid' });
      backend.value('seen').delete(key);
    }
  },
});
const server = process.env.PORT ? serveStatus(consumer, Number(process.env.PORT)) : undefined;
await consumer.finished.finally(() => server?.close());
