// Says of each order whether it was paid within a minute. Both topics are keyed by the order's id.
//
//   node dist/examples/orders/join.js <broker> <store> <dir>
import kafkajs from 'kafkajs';
import type { Backend } from 'keygroups';
import { kafkajsClient, runConsumer } from 'keygroups/kafka';

const [broker, store, dir] = process.argv.slice(2) as [string, string, string];
const PAY_WITHIN_MS = 60_000;
const PRODUCER_DELAY_MS = 600_000; // The longest that a message may take to reach Kafka.
const stopping = new AbortController();
process.once('SIGTERM', () => stopping.abort());
const seenIn = (backend: Backend) => backend.value<Record<string, number>>('seen', { ttlMs: 86_400_000 });

await runConsumer({
  client: kafkajsClient(new kafkajs.Kafka({ brokers: [broker], logLevel: 0 }), { sessionTimeoutMs: 4000 }),
  group: 'order-checker',
  topics: ['orders', 'payments'],
  store,
  dir,
  signal: stopping.signal,
  checkpointIntervalMs: 500,
  handler({ topic, key, timestamp }, backend, { emit }) {
    const [id, seen, deadlines] = [String(key), seenIn(backend), backend.timers('deadlines')];
    const times = { ...seen.get(id), [topic]: timestamp };
    seen.set(id, times);
    if (topic === 'orders') deadlines.set(id, timestamp + PAY_WITHIN_MS);
    if (!times.orders || !times.payments || times.payments >= times.orders + PAY_WITHIN_MS) return;
    emit({ topic: 'results', key: id, value: 'paid' });
    seen.delete(id);
    deadlines.delete(id, times.orders + PAY_WITHIN_MS);
  },
  onTick(backend, { caughtUp, streamTime, emit }) {
    // Time is that of the messages. Only when there are none left does the clock move it on.
    const now = caughtUp ? Math.max(streamTime, Date.now() - PRODUCER_DELAY_MS) : streamTime;
    for (const { key } of backend.timers<string>('deadlines').due(now)) {
      emit({ topic: 'results', key, value: 'unpaid' });
      seenIn(backend).delete(key);
    }
  },
});
