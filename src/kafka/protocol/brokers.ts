import { KeyGroupsError } from '../../base/errors.js';
import { Broker, type Traffic } from './broker.js';
import type { Address, Driver, Link, Metadata } from './driver.js';
import { BrokerError } from './failure.js';

/** After this long without an answer, a broker may be hung, and another one is asked about it. */
const SUSPICION_MS = 1000;

export const nameOf = ({ host, port }: Address): string => `${host}:${port}`;

/**
 * Which brokers there are. A broker that is paused or cut off keeps its sockets open, so a request to it
 * would wait for its whole timeout, long after the cluster has replaced it. Hence two rules:
 *
 * 1. A question that any broker can answer goes to one more broker for each second without an answer.
 * 2. While a request is slow, the list of brokers is read every second. The cluster takes a broker off that
 *    list when it fails over, and the requests to that broker then fail at once.
 */
export class Brokers {
  readonly #driver: Driver;
  readonly #open = new Map<string, Broker>();
  /** The one that answered last comes first. */
  #listed: Address[] = [];
  #checking = false;
  #closed: Error | undefined;

  constructor(driver: Driver) {
    this.#driver = driver;
  }

  async ask<T>(address: Address, request: (link: Link) => Promise<T>, traffic?: Traffic): Promise<T> {
    const watch = setInterval(() => this.#checkList(), SUSPICION_MS);
    try {
      return await this.#broker(address).ask(request, traffic);
    } finally {
      clearInterval(watch);
    }
  }

  /** The seeds are for the start, and for when every listed broker has gone. */
  async askAny<T>(request: (link: Link) => Promise<T>): Promise<T> {
    const tried = this.#listed.map(nameOf);
    if (tried.length === 0) return this.#firstAnswer(await this.#driver.seeds(), request);
    try {
      return await this.#firstAnswer(this.#listed, request);
    } catch (error) {
      if (error instanceof BrokerError || this.#closed) throw error;
      const seeds = (await this.#driver.seeds()).filter((seed) => !tried.includes(nameOf(seed)));
      if (seeds.length === 0) throw error;
      return this.#firstAnswer(seeds, request);
    }
  }

  async metadata(topics: readonly string[]): Promise<Metadata> {
    const metadata = await this.askAny((link) => link.metadata(topics));
    if (metadata.brokers.length > 0) this.#relist(metadata.brokers);
    return metadata;
  }

  close(): void {
    this.#closed = new KeyGroupsError('CLOSED', 'The connection to Kafka is closed');
    for (const broker of this.#open.values()) broker.close(this.#closed);
  }

  #firstAnswer<T>(addresses: readonly Address[], request: (link: Link) => Promise<T>): Promise<T> {
    const untried = [...addresses];
    let unfailed = untried.length;
    let timer: NodeJS.Timeout | undefined;
    return new Promise<T>((resolve, reject) => {
      const askNext = async (): Promise<void> => {
        const address = untried.shift();
        if (!address) return;
        timer?.refresh();
        try {
          resolve(await this.#broker(address).ask(request));
          this.#putFirst(address);
        } catch (error) {
          if (--unfailed === 0 || error instanceof BrokerError || error instanceof KeyGroupsError)
            reject(error);
          else void askNext();
        }
      };
      timer = setTimeout(() => void askNext(), SUSPICION_MS);
      void askNext();
    }).finally(() => {
      untried.length = 0;
      clearTimeout(timer);
    });
  }

  #putFirst(address: Address): void {
    const at = this.#listed.findIndex((listed) => nameOf(listed) === nameOf(address));
    if (at > 0) this.#listed.unshift(...this.#listed.splice(at, 1));
  }

  #relist(brokers: readonly Address[]): void {
    const [first] = this.#listed;
    this.#listed = [...brokers];
    if (first) this.#putFirst(first);
    const names = new Set(brokers.map(nameOf));
    for (const [name, broker] of this.#open) {
      if (names.has(name)) continue;
      this.#open.delete(name);
      broker.close(new Error(`${name} is not among the cluster's brokers`));
    }
  }

  #checkList(): void {
    if (this.#checking) return;
    this.#checking = true;
    void this.metadata([])
      .catch(() => {}) // The slow request reports its own failure.
      .finally(() => (this.#checking = false));
  }

  #broker(address: Address): Broker {
    if (this.#closed) throw this.#closed;
    const name = nameOf(address);
    if (!this.#open.has(name)) this.#open.set(name, new Broker(this.#driver, address));
    return this.#open.get(name)!;
  }
}
