// One consumer process of chaos.test.ts, on the built package. It tells its parent of each event.
import { subscribe } from 'node:diagnostics_channel';
import { setImmediate as nextTurn } from 'node:timers/promises';
import kafkajs from 'kafkajs';
import { kafkajsClient, startConsumer } from 'keygroups/kafka';

const kafka = new kafkajs.Kafka({
  brokers: [process.env.KEYGROUPS_TEST_KAFKA],
  logLevel: kafkajs.logLevel.NOTHING,
  connectionTimeout: 30_000,
});
const stopping = new AbortController();
process.once('SIGTERM', () => stopping.abort());
process.once('disconnect', () => process.exit(1));
process.channel.unref();

// A signal from the parent would come too late for the short phases of a move.
let { dieWhile, ...options } = JSON.parse(process.argv[2]);
process.on('message', (message) => ({ dieWhile } = message));
subscribe('keygroups:partition', ({ event, partition }) => {
  if (consumer.status().partitions.some(({ phase }) => phase === dieWhile))
    process.kill(process.pid, 'SIGKILL');
  process.send({ event, partition });
});

const consumer = startConsumer({
  ...options,
  client: kafkajsClient(kafka, { sessionTimeoutMs: 4000, heartbeatIntervalMs: 200 }),
  checkpointIntervalMs: 700,
  signal: stopping.signal,
  handler({ key, value, offset }, backend, { emit }) {
    const counts = backend.value('counts');
    const count = (counts.get(String(key)) ?? 0) + 1;
    // Each message says what its key's count must be, so a loss cannot hide behind a duplicate.
    if (count !== Number(value)) throw new Error(`${String(key)} counts ${count}, not ${Number(value)}`);
    counts.set(String(key), count);
    emit({ topic: options.outputTopics[0], key, value });
    return offset % 7n === 0n ? nextTurn() : undefined;
  },
});
await consumer.finished;
