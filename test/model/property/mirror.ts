import { deepStrictEqual as equal, ok } from 'node:assert';
import type { Backend, Key, StateKind } from 'keygroups';
import { type Cluster, noise } from '../../support/cluster.js';
import { afterOutage, type StoreOutage } from '../../support/outage.js';
import type { Block, FieldRange, Step, Target, Write } from './histories.js';
import { compareKeys, keyAt, Model, NAMES, show } from './model.js';

export type StepOf<Name> = Extract<Step, { do: Name }>;
type Item = [key: number, text: string];

/** Does each read and write on both a cluster and a model, and throws where they differ. */
export class Mirror {
  model = new Model();
  /** It never goes back, not even in a crash: what has expired may be gone. */
  now = 0;
  /** While it is set, each call that may read is first made with the store failing, and then made again. */
  outage: StoreOutage | undefined;
  /** During a rescale, the keys that are on their way. Writes leave them out. */
  isMoving: ((key: Key) => boolean) | undefined;
  readonly #cluster: Cluster;
  #serial = 0;

  constructor(cluster: Cluster) {
    this.#cluster = cluster;
  }

  write(step: Write): void {
    if (step.do === 'drop') {
      if (this.isMoving) return;
      for (const backend of this.#cluster.backends) this.#try(() => backend.drop(step.name));
      return this.model.drop(step.name);
    }
    for (let key = step.key; key < step.key + step.keys; key++) {
      if (this.isMoving?.(keyAt(key))) continue;
      if (step.do === 'put') this.#put(step, key);
      else if (step.do === 'refresh') this.#refresh(step, key);
      else if (step.do === 'clearRange') this.#clearRange(step, key);
      else this.#remove(step, key);
    }
  }

  /** Reads one key, through an iterator if its kind has one. */
  read({ kind, name, key: index, start, end, reverse, meanwhile }: Omit<StepOf<'read'>, 'do'>): void {
    const key = keyAt(index);
    const owner = this.#cluster.ownerOf(key);
    const live = this.model.live(name, index, this.now);
    // Left to chance, a write would seldom hit the key that is being read.
    const writes = meanwhile.map((write, nth) =>
      nth === 1 ? write : aimedAt({ kind, name }, { ...write, key: index } as Write),
    );
    if (kind === 'value')
      return equal(
        this.#try(() => owner.value(name).get(key)),
        live[0]?.[1],
      );
    if (kind === 'timers')
      return equal(this.#try(() => owner.timers(name).peek())?.time, this.#timersOf(owner, name)[0]?.time);
    if (kind === 'list') {
      const items = live.map(([, value]) => value);
      return this.#expect(() => owner.list(name).values(key), writes, items);
    }
    const map = owner.map(name);
    const entries = live
      .filter(([slot]) => isWithin({ start, end }, slot))
      .map(([slot, value]) => [keyAt(slot), value] as const)
      .sort(([a], [b]) => (reverse ? -1 : 1) * compareKeys(a, b));
    if (start !== undefined)
      equal(
        this.#try(() => map.get(key, keyAt(start))),
        new Map(live).get(start),
      );
    this.#expect(() => map.entries(key, { ...fieldsOf({ start, end }), reverse }), writes, entries);
  }

  /** Goes through all of a backend's keys. */
  scan(backend: Backend, target: Target, meanwhile: Write[]): void {
    if (this.outage) this.#try(() => this.#scanWith(backend, target, []));
    this.#scanWith(backend, target, meanwhile);
  }

  #scanWith(backend: Backend, target: Target, meanwhile: Write[]): void {
    const [items, expected] = this.#openScan(backend, target);
    equal(this.#drain(items, meanwhile).sort(), expected.map(([, text]) => text).sort());
  }

  /** Takes one item, and the rest only after `pause`. The rest lacks the keys that the backend has lost by then. */
  async scanAround(backend: Backend, target: Target, pause: () => Promise<void>): Promise<void> {
    const [items, expected] = this.#openScan(backend, target);
    const found: string[] = [];
    for (const item of items) if (found.push(item) === 1) await pause();
    if (found.length === 0) await pause();
    const left = expected.filter(
      ([key, text]) => text === found[0] || this.#cluster.ownerOf(keyAt(key)) === backend,
    );
    equal(found.sort(), left.map(([, text]) => text).sort());
  }

  async ready({ keys, meanwhile }: StepOf<'ready'>): Promise<void> {
    const all = Array.from({ length: keys }, (_, index) => keyAt(index));
    const loading = this.#cluster.backends.map((backend) =>
      afterOutage(() => backend.ready(all.filter((key) => this.#cluster.ownerOf(key) === backend))),
    );
    for (const write of meanwhile) this.write(write);
    await Promise.all(loading);
  }

  async prefetch({ name, keys, meanwhile }: StepOf<'prefetch'>): Promise<void> {
    const indexes = Array.from({ length: keys }, (_, index) => index);
    this.model.open(name);
    const loading = this.#cluster.backends.map((backend) =>
      afterOutage(() =>
        backend
          .value(name)
          .prefetch(indexes.map(keyAt).filter((key) => this.#cluster.ownerOf(key) === backend)),
      ),
    );
    for (const write of meanwhile) this.write(aimedAt({ kind: 'value', name }, write));
    await Promise.all(loading);
    for (const key of indexes) this.#readWhole({ kind: 'value', name }, key);
  }

  /** Fires up to `limit` timers. `due` is live, so it has to see what is written on the way. */
  fire(backend: Backend, name: string, until: number, limit: number, meanwhile: Write[]): void {
    const writes = [...meanwhile];
    let pending = this.#timersOf(backend, name);
    const due = backend.timers(name).due(until)[Symbol.iterator]();
    for (let next; !(next = this.#try(() => due.next())).done;) {
      const { key, time } = next.value;
      ok(time <= until && time === pending[0]?.time, `a timer at ${time} fired out of turn`);
      const at = pending.findIndex((timer) => timer.time === time && show(keyAt(timer.key)) === show(key));
      ok(at >= 0, `${show(key)} has no timer at ${time}`);
      this.model.slots(name, pending.splice(at, 1)[0]!.key).delete(time);
      if (--limit === 0) return;
      const write = writes.shift();
      if (!write || write.do === 'drop') continue;
      this.write(aimedAt({ kind: 'timers', name }, write));
      pending = this.#timersOf(backend, name);
    }
    ok(
      pending.every(({ time }) => time > until),
      'a timer that was due did not fire',
    );
  }

  /** Compares everything. The last time, it also fires all the timers. */
  verify(last: boolean): void {
    const { backends } = this.#cluster;
    const listed = backends.flatMap((backend) => backend.states().map(({ name }) => name));
    equal([...new Set(listed)].sort(), this.model.names);
    for (const [kind, names] of Object.entries(NAMES) as [StateKind, readonly string[]][]) {
      for (const name of names) {
        for (const backend of backends) {
          this.scan(backend, { kind, name }, []);
          if (kind === 'timers') this.fire(backend, name, last ? Infinity : -1, Infinity, []);
          equal(backend.stats().openIterators, 0);
        }
        if (kind !== 'timers')
          for (const key of this.model.open(name).keys()) this.#readWhole({ kind, name }, key);
      }
    }
  }

  /** A state's items as text, and what they should be. */
  #openScan(backend: Backend, { kind, name }: Target): [items: Iterable<string>, expected: Item[]] {
    if (kind === 'timers') {
      const expected = this.#timersOf(backend, name).map(({ key, time }): Item => [
        key,
        `${show(keyAt(key))} at ${time}`,
      ]);
      return [mapped(backend.timers(name).entries(), ({ key, time }) => `${show(key)} at ${time}`), expected];
    }
    const expected = this.#keysOf(backend, name).flatMap((index): Item[] => {
      const [first] = this.model.live(name, index, this.now);
      return first ? [[index, show(keyAt(index)) + (kind === 'value' ? ` = ${first[1]}` : '')]] : [];
    });
    if (kind === 'value')
      return [
        mapped(backend.value<string>(name).entries(), ([key, value]) => `${show(key)} = ${value}`),
        expected,
      ];
    return [mapped((kind === 'map' ? backend.map(name) : backend.list(name)).keys(), show), expected];
  }

  #readWhole(target: Target, key: number): void {
    this.read({ ...target, key, start: undefined, end: undefined, reverse: key % 2 > 0, meanwhile: [] });
  }

  #put(step: StepOf<'put'>, index: number): void {
    const { kind, name, bytes, ttlMs, combined } = step;
    const key = keyAt(index);
    const owner = this.#cluster.ownerOf(key);
    const deadline = ttlMs === undefined || kind === 'timers' ? Infinity : this.now + ttlMs;
    const items: string[] = [];
    for (const slot of slotsOf(step)) {
      const value = `${++this.#serial} ${noise(this.#serial, bytes).toString('base64')}`;
      if (kind === 'value' && combined) {
        const old = this.model.live(name, index, this.now)[0]?.[1];
        equal(
          this.#try(() => owner.value(name, { ttlMs }).update(key, (found) => (equal(found, old), value))),
          value,
        );
      } else if (kind === 'value') owner.value(name, { ttlMs }).set(key, value);
      else if (kind === 'list' && combined) items.push(value);
      else if (kind === 'map') owner.map(name, { ttlMs }).set(key, keyAt(slot), value);
      else if (kind === 'list') owner.list(name, { ttlMs }).push(key, value);
      else owner.timers(name).set(key, slot);
      this.model.slots(name, index).set(kind === 'list' ? this.#serial : slot, { value, deadline });
    }
    if (items.length > 0) owner.list(name, { ttlMs }).pushAll(key, items);
  }

  /** A refresh never shortens a life, and never brings back what has expired. */
  #refresh({ kind, name, ttlMs }: StepOf<'refresh'>, index: number): void {
    if (kind === 'timers') return;
    const key = keyAt(index);
    const owner = this.#cluster.ownerOf(key);
    const options = { ttlMs, ttlRefresh: 'read' } as const;
    const live = this.model.live(name, index, this.now);
    if (kind === 'value')
      equal(
        this.#try(() => owner.value(name, options).get(key)),
        live[0]?.[1],
      );
    else if (kind === 'map')
      equal(this.#try(() => [...owner.map(name, options).entries(key)]).length, live.length);
    else equal(this.#try(() => [...owner.list(name, options).values(key)]).length, live.length);
    const slots = this.model.slots(name, index);
    for (const [slot, value] of live)
      slots.set(slot, { value, deadline: Math.max(slots.get(slot)!.deadline, this.now + ttlMs) });
  }

  #clearRange(step: StepOf<'clearRange'>, index: number): void {
    const map = this.#cluster.ownerOf(keyAt(index)).map(step.name);
    this.#try(() => map.clear(keyAt(index), fieldsOf(step)));
    const slots = this.model.slots(step.name, index);
    for (const slot of slots.keys()) if (isWithin(step, slot)) slots.delete(slot);
  }

  #remove(step: Block & { do: 'delete' | 'clear' }, index: number): void {
    const { kind, name } = step;
    const key = keyAt(index);
    const owner = this.#cluster.ownerOf(key);
    const slots = this.model.slots(name, index);
    if (kind === 'list' || (kind === 'map' && step.do === 'clear')) {
      this.#try(() => (kind === 'map' ? owner.map(name) : owner.list(name)).clear(key));
      return slots.clear();
    }
    for (const slot of slotsOf(step)) {
      if (kind === 'value') owner.value(name).delete(key);
      else if (kind === 'map') owner.map(name).delete(key, keyAt(slot));
      else this.#try(() => owner.timers(name).delete(key, slot));
      slots.delete(slot);
    }
  }

  #try<T>(call: () => T): T {
    return this.outage ? this.outage.during(call) : call();
  }

  /** A scan that failed cannot go on, and one with writes on the way cannot be repeated. So failures get their own. */
  #expect(open: () => Iterable<unknown>, meanwhile: Write[], expected: unknown[]): void {
    if (this.outage)
      equal(
        this.#try(() => [...open()]),
        expected,
      );
    equal(this.#drain(open(), meanwhile), expected);
  }

  /** Collects the items, making one write before each of the first ones. */
  #drain<T>(items: Iterable<T>, meanwhile: Write[]): T[] {
    const found: T[] = [];
    if (meanwhile[0]) this.write(meanwhile[0]);
    for (const item of items) {
      const write = meanwhile[found.push(item)];
      if (write) this.write(write);
    }
    return found;
  }

  #keysOf(backend: Backend, name: string): number[] {
    return [...this.model.open(name).keys()].filter(
      (index) => this.#cluster.ownerOf(keyAt(index)) === backend,
    );
  }

  #timersOf(backend: Backend, name: string): { key: number; time: number }[] {
    return this.#keysOf(backend, name)
      .flatMap((key) => [...this.model.slots(name, key).keys()].map((time) => ({ key, time })))
      .sort((a, b) => a.time - b.time);
  }
}

function slotsOf({ kind, slot, slots }: Block): number[] {
  return kind === 'value' ? [0] : Array.from({ length: slots }, (_, index) => slot + index);
}

/** The same write to another state. Only a map has a range to clear. */
function aimedAt(target: Target, write: Write): Write {
  return write.do === 'clearRange' ? write : { ...write, ...target };
}

function fieldsOf({ start, end }: FieldRange): { start: Key | undefined; end: Key | undefined } {
  return { start: start === undefined ? start : keyAt(start), end: end === undefined ? end : keyAt(end) };
}

function isWithin({ start, end }: FieldRange, slot: number): boolean {
  const order = (bound: number): number => compareKeys(keyAt(slot), keyAt(bound));
  return (start === undefined || order(start) >= 0) && (end === undefined || order(end) < 0);
}

function* mapped<T>(items: Iterable<T>, text: (item: T) => string): Iterable<string> {
  for (const item of items) yield text(item);
}
