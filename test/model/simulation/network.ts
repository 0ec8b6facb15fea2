// What lies between the simulated processes and their store and changelog. It fails and delays calls, and tells the
// schedule when every task has either ended or is waiting for a delayed call.
import { setImmediate } from 'node:timers/promises';
import type { Changelog, ObjectStore } from 'keygroups';
import { resolveStore } from '../../../src/store/location.js';
import { markReopenable } from '../../../src/store/object-store.js';
import { type Call, intercepted, type Interceptor } from '../../support/intercepted-store.js';
import { unguardedMemoryStore } from '../../support/memory-store.js';
import { MirroredObjects } from './mirrored-objects.js';
import type { Random } from './random.js';

const FAULTS = ['failBefore', 'failAfter', 'landLate', 'delayBefore', 'delayAfter'] as const;
export type Fault = (typeof FAULTS)[number];

/** One job's or backend's connection. */
export interface Link {
  readonly store: ObjectStore;
  /** The changelog, as seen over this link. */
  to(changelog: Changelog): Changelog;
  /** Calls that its owner is waiting for. */
  delayed: number;
  /** Once set, as after a crash, no new call takes effect. Those under way still may. */
  cut: boolean;
}

export interface NetworkEvents {
  fault(fault: Fault, call: Call): void;
  /** After each call that may have changed the store. */
  changed(): void;
}

export class Network {
  faultPercent: number;
  readonly #objects: Map<string, Buffer>;
  readonly #random: Random;
  readonly #events: NetworkEvents;
  readonly #held: (() => void)[] = [];
  readonly #tasks = new Set<readonly Link[]>();
  #wake = (): void => {};

  constructor(objects: Map<string, Buffer>, random: Random, faultPercent: number, events: NetworkEvents) {
    this.#objects = objects;
    this.#random = random;
    this.faultPercent = faultPercent;
    this.#events = events;
  }

  link(): Link {
    const send: Interceptor = (call, effect) => this.#send(link, call, effect);
    const objects = this.#objects;
    const store = resolveStore(intercepted(unguardedMemoryStore(objects), send));
    // The thread of a lazy restore meets no fault of the network, but does see what collection deletes.
    if (objects instanceof MirroredObjects) markReopenable(store, () => ({ directory: objects.directory }));
    const link: Link = {
      store,
      to: (changelog) => interceptedLog(changelog, send),
      delayed: 0,
      cut: false,
    };
    return link;
  }

  /** `task` uses these links and never rejects. */
  track(links: readonly Link[], task: Promise<void>): void {
    const entry = [...links];
    this.#tasks.add(entry);
    void task.then(() => {
      this.#tasks.delete(entry);
      this.#wake();
    });
  }

  /** Resolves when each task has ended, or has a link with a delayed call. */
  async settle(): Promise<void> {
    const running = (): boolean => [...this.#tasks].some((links) => links.every((link) => !link.delayed));
    do {
      while (running()) await new Promise<void>((resolve) => (this.#wake = resolve));
      await setImmediate();
    } while (running());
  }

  releaseOne(): void {
    this.#held.splice(this.#random.below(this.#held.length), 1)[0]?.();
  }

  /** Ends the faults, and lets every delayed call and late effect through. */
  async heal(): Promise<void> {
    this.faultPercent = 0;
    while (this.#held.length > 0 || this.#tasks.size > 0) {
      this.releaseOne();
      await this.settle();
    }
  }

  async #send<T>(link: Link, call: Call, effect: () => Promise<T>): Promise<T> {
    if (link.cut) throw new Error(`injected crash before ${call}`);
    const writes = /^(create|put|delete|append|truncate)/.test(call);
    const apply = async (): Promise<T> => {
      const result = await effect();
      if (writes) this.#events.changed();
      return result;
    };
    // Reads outnumber writes, and it is the writes that can do harm.
    if (!this.#random.percent(writes ? this.faultPercent : this.faultPercent / 4)) return apply();
    const fault = this.#random.pick(FAULTS)!;
    this.#events.fault(fault, call);
    if (fault === 'delayBefore' || fault === 'delayAfter') {
      if (fault === 'delayBefore') await this.#delay(link);
      const result = await apply();
      if (fault === 'delayAfter') await this.#delay(link);
      return result;
    }
    // The schedule waits for the effect, so that no call fails once the network has healed.
    const land = (): Promise<void> => {
      const landed = apply().then(
        () => {},
        () => {},
      );
      this.track([], landed);
      return landed;
    };
    if (fault === 'failAfter') await land();
    if (fault === 'landLate') this.#held.push(() => void land());
    throw new Error(`injected ${fault} of ${call}`);
  }

  async #delay(link: Link): Promise<void> {
    if (this.faultPercent === 0) return; // The network healed while the call took effect.
    link.delayed++;
    this.#wake();
    await new Promise<void>((resolve) =>
      this.#held.push(() => {
        link.delayed--;
        resolve();
      }),
    );
  }
}

function interceptedLog(changelog: Changelog, send: Interceptor): Changelog {
  return {
    location: changelog.location,
    async connect(options) {
      const real = await changelog.connect(options);
      return {
        ...real,
        bounds: (partition) => send(`bounds ${partition}`, () => real.bounds(partition)),
        read: (partition, span) => send(`read ${partition} ${span.start}`, () => real.read(partition, span)),
        truncate: (partition, offset) =>
          send(`truncate ${partition} ${offset}`, () => real.truncate!(partition, offset)),
        append(partition, records) {
          // An append that lands late holds its own bytes, as a request on the wire does.
          const copies = records.map(({ key, value }) => ({
            key: Buffer.from(key),
            value: value && Buffer.from(value),
          }));
          return send(`append ${partition}`, () => real.append(partition, copies));
        },
      };
    },
  };
}
