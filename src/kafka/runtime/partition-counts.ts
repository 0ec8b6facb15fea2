import { setImmediate as nextTurn } from 'node:timers/promises';
import type { KafkaConnection } from '../client/types.js';
import { commonCount } from '../partitioners.js';

/** Asks the broker how many partitions topics have. Callers that ask together share one request. */
export class PartitionCounts {
  readonly #connection: KafkaConnection;
  /** By topic, the request that has not been sent yet. One that has been sent may be older than its caller's news. */
  readonly #unsent = new Map<string, Promise<number>>();

  constructor(connection: KafkaConnection) {
    this.#connection = connection;
  }

  async of(topic: string): Promise<number> {
    const request = this.#unsent.get(topic) ?? this.#send(topic);
    this.#unsent.set(topic, request);
    return request;
  }

  /** The count that all these topics have. */
  async common(topics: readonly string[]): Promise<number> {
    return commonCount(topics, await Promise.all(topics.map((topic) => this.of(topic))));
  }

  async #send(topic: string): Promise<number> {
    await nextTurn();
    this.#unsent.delete(topic);
    return this.#connection.partitionCount({ topic });
  }
}
