import { describe, invalid } from '../base/errors.js';
import { NEVER } from '../rows/stored-value.js';
import { readInteger, readKey, readKeyGroup, writeInteger } from '../format/key-encoding.js';
import type { Key } from '../format/key-groups.js';
import type { NamedState } from './named-state.js';
import { scanState } from './scan.js';
import { scratch } from './stored-key.js';
import { TimerQueue } from './timer-queue.js';
import type { Timers } from './types.js';

const NO_PAYLOAD = new Uint8Array(0);
const TIME_BYTES = 8;

export class StoredTimers<K extends Key> implements Timers<K> {
  readonly #state: NamedState;
  /** Built when it is first needed, so that opening the state reads nothing. */
  #queue: TimerQueue | undefined;

  constructor(state: NamedState) {
    this.#state = state;
  }

  set(key: K, time: number): void {
    const length = this.#write(key, time);
    this.#state.assertWritable();
    this.#state.beforeWrite();
    this.#state.keyspace.put(scratch, length, NO_PAYLOAD, NEVER);
    this.#queue?.added(readKeyGroup(scratch), this.#id(length));
  }

  delete(key: K, time: number): void {
    const length = this.#write(key, time);
    this.#state.assertWritable();
    this.#state.keyspace.delete(scratch, length);
    const queue = this.#queue;
    this.#queue = undefined; // If reading more timers fails, the queue is out of step and must be rebuilt.
    queue?.removed(readKeyGroup(scratch), this.#id(length));
    this.#queue = queue;
  }

  peek(): { key: K; time: number } | undefined {
    const { keyspace, keys } = this.#state;
    keyspace.assertUsable();
    const id = (this.#queue ??= new TimerQueue(keyspace, keys)).earliest();
    if (id === undefined) return undefined;
    scratch.write(id, 'latin1');
    return readTimer(scratch, 0);
  }

  due(time: number): Iterable<{ key: K; time: number }> {
    if (typeof time !== 'number' || Number.isNaN(time))
      throw invalid(`due takes a number, not ${describe(time)}`);
    this.#state.keyspace.assertUsable();
    return this.#fire(time);
  }

  entries(): Iterable<{ key: K; time: number }> {
    const { keyspace, keys } = this.#state;
    return scanState(keyspace, keys, (cursor) => {
      const timer = readTimer<K>(cursor.key, keys.restAt);
      cursor.next();
      return timer;
    });
  }

  /** Call after the stored timers were changed from outside. */
  reset(): void {
    this.#queue = undefined;
  }

  *#fire(time: number): Generator<{ key: K; time: number }> {
    for (let timer = this.peek(); timer && timer.time <= time; timer = this.peek()) {
      this.delete(timer.key, timer.time);
      yield timer;
    }
  }

  #write(key: K, time: number): number {
    if (!Number.isSafeInteger(time))
      throw invalid(`A timer's time must be a safe integer, not ${describe(time)}`);
    const { keys } = this.#state;
    const length = keys.write(key, TIME_BYTES);
    writeInteger(scratch, keys.restAt, time);
    return length;
  }

  #id(length: number): string {
    return scratch.toString('latin1', this.#state.keys.restAt, length);
  }
}

function readTimer<K extends Key>(source: Buffer, at: number): { key: K; time: number } {
  return { key: readKey(source, at + TIME_BYTES) as K, time: readInteger(source, at) };
}
