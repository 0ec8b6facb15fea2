import pLimit from 'p-limit';
import { untilAborted } from '../../base/abort.js';
import type { Address, Driver, Link } from './driver.js';
import { BrokerError } from './failure.js';

const MAX_SOCKETS = 8;

/** A broker enforces a byte quota by ignoring a socket for a while, which must not hold up a heartbeat. */
export type Traffic = 'records' | 'control';

/**
 * The sockets to one broker. A broker answers a socket's requests in turn, and it may hold a join for
 * minutes or a fetch until data arrives. So each request has a socket to itself while it runs.
 */
export class Broker {
  readonly #driver: Driver;
  readonly #address: Address;
  readonly #limit = pLimit(MAX_SOCKETS);
  readonly #idle: Record<Traffic, Link[]> = { records: [], control: [] };
  readonly #closed = new AbortController();

  constructor(driver: Driver, address: Address) {
    this.#driver = driver;
    this.#address = address;
  }

  ask<T>(request: (link: Link) => Promise<T>, traffic: Traffic = 'control'): Promise<T> {
    const { signal } = this.#closed;
    return this.#limit(async () => {
      signal.throwIfAborted();
      const link = this.#takeIdle(traffic) ?? (await untilAborted(this.#dial(signal), signal));
      let reusable = true;
      try {
        return await untilAborted(request(link), signal);
      } catch (error) {
        reusable = error instanceof BrokerError;
        throw error;
      } finally {
        if (reusable && !signal.aborted) this.#idle[traffic].push(link);
        else link.close();
      }
    });
  }

  /** The requests in progress reject with `reason`. */
  close(reason: Error): void {
    this.#closed.abort(reason);
    for (const link of Object.values(this.#idle).flatMap((idle) => idle.splice(0))) link.close();
  }

  async #dial(signal: AbortSignal): Promise<Link> {
    const link = await this.#driver.dial(this.#address, signal);
    if (signal.aborted) link.close();
    return link;
  }

  #takeIdle(traffic: Traffic): Link | undefined {
    for (let link; (link = this.#idle[traffic].pop()); link.close()) {
      if (link.isOpen()) return link;
    }
    return undefined;
  }
}
