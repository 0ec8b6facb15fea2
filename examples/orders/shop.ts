// Makes up orders and payments, on a clock of its own, and remembers what the result of each order must be.
import kafkajs, { type Kafka, type Message } from 'kafkajs';

const MS_BETWEEN_ORDERS = 100;
/** From an order to its payment. One comes first, one just in time, two too late, and one never. */
const DELAYS_MS = [-50, 0, 1000, 30_000, 45_000, 59_999, 60_000, 70_000, Infinity];

export class Shop {
  readonly expected = new Map<string, 'paid' | 'unpaid'>();
  readonly #kafka: Kafka;
  /** It sells 20 minutes' orders in seconds, so it starts early: a time ahead of the real clock would not count. */
  #now = Date.now() - 1_800_000;
  #payments: { key: string; at: number }[] = [];

  constructor(kafka: Kafka) {
    this.#kafka = kafka;
  }

  /** Sends more orders, and the payments that are due by the last of them. */
  async sell(count: number, delaysMs = DELAYS_MS): Promise<void> {
    const orders: Message[] = [];
    for (let i = 0; i < count; i++) {
      const key = `order-${this.expected.size}`;
      const delayMs = delaysMs[this.expected.size % delaysMs.length]!;
      this.#now += MS_BETWEEN_ORDERS;
      orders.push({ key, value: '', timestamp: String(this.#now) });
      if (delayMs < Infinity) this.#payments.push({ key, at: this.#now + delayMs });
      this.expected.set(key, delayMs < 60_000 ? 'paid' : 'unpaid');
    }
    const due = this.#payments.filter(({ at }) => at <= this.#now).sort((a, b) => a.at - b.at);
    this.#payments = this.#payments.filter(({ at }) => at > this.#now);

    // A new producer knows the present number of partitions.
    const producer = this.#kafka.producer({ createPartitioner: kafkajs.Partitioners.DefaultPartitioner });
    await producer.connect();
    // Payments go first. An order that overtook them would move time past deadlines that they have met.
    const payments = due.map(({ key, at }) => ({ key, value: '', timestamp: String(at) }));
    await producer.send({ topic: 'payments', messages: payments });
    await producer.send({ topic: 'orders', messages: orders });
    await producer.disconnect();
  }

  /** Sends orders that are paid at once, until every earlier deadline has passed in every partition. */
  async close(): Promise<void> {
    await this.sell(1000, [0]);
  }
}
