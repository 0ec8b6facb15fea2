import { setImmediate as nextTurn } from 'node:timers/promises';
import { invalid, KeyGroupsError, typed } from '../base/errors.js';
import { callUser } from '../base/user-code.js';
import type { Changelog, ChangelogBatch, ChangelogConnection, ChangelogRecord, OffsetSpan } from './types.js';

const isCount = (value: unknown): value is number => Number.isSafeInteger(value) && (value as number) >= 0;

/** By `connect`, so that a changelog in which a user replaces it counts as theirs. */
const builtIns = new WeakSet<object>();

/** Marks a changelog of our own, in which a TypeError is a bug and not a passing failure. */
export function builtIn(changelog: Changelog): Changelog {
  builtIns.add(Reflect.get(changelog, 'connect'));
  return changelog;
}

/** A changelog of our own types its errors first, so that the guard does not take a bug in it for the user's. */
function callOn<T>(
  changelog: Changelog,
  doing: string,
  signal: AbortSignal | undefined,
  call: () => Promise<T>,
): Promise<T> {
  if (!builtIns.has(Reflect.get(changelog, 'connect'))) return callUser(doing, signal, call);
  return callUser(doing, signal, () =>
    (async () => call())().catch((error: unknown) => Promise.reject(typed(error, doing))),
  );
}

/** Wraps a changelog's connection, which may be a user's: checks its answers, types its errors, heeds signals. */
export class Connection {
  readonly location: string;
  readonly id: string | undefined;
  readonly partitions: number;
  readonly batchBytes: number;
  readonly compaction: ChangelogConnection['compaction'];
  readonly truncates: boolean;
  readonly #changelog: Changelog;
  readonly #connection: ChangelogConnection;

  private constructor(location: string, changelog: Changelog, connection: ChangelogConnection) {
    this.location = location;
    this.id = connection.id;
    this.partitions = connection.partitions;
    this.batchBytes = connection.batchBytes;
    this.compaction = connection.compaction;
    this.truncates = connection.truncate !== undefined;
    this.#changelog = changelog;
    this.#connection = connection;
  }

  static async open(changelog: Changelog, id: string | undefined, signal?: AbortSignal): Promise<Connection> {
    const location = typeof changelog.location === 'string' ? changelog.location : 'the custom changelog';
    const connecting = (async () => new Connection(location, changelog, await changelog.connect({ id })))();
    try {
      const connection = await callOn(changelog, `connect to ${location}`, signal, () => connecting);
      if (![connection.partitions, connection.batchBytes].every((count) => isCount(count) && count > 0))
        throw connection.#wrongResult('connect', 'partitions and batchBytes above 0');
      return connection;
    } catch (error) {
      // If we gave up waiting, the connection may still arrive.
      connecting.then((connection) => connection.close()).catch(() => {});
      throw error;
    }
  }

  async bounds(partition: number, signal: AbortSignal | undefined): Promise<OffsetSpan> {
    const span = await this.#call('read', signal, () => this.#connection.bounds(partition));
    return this.#span('bounds', span, 0);
  }

  async append(
    partition: number,
    records: readonly ChangelogRecord[],
    signal: AbortSignal,
  ): Promise<OffsetSpan> {
    const span = await this.#call('append to', signal, () => this.#connection.append(partition, records));
    return this.#span('append', span, 1);
  }

  /** Lets the event loop turn between batches. Throws CORRUPT if the changelog does not hold all of the span. */
  async *read(
    partition: number,
    { start, end }: OffsetSpan,
    signal: AbortSignal | undefined,
  ): AsyncGenerator<ChangelogBatch & OffsetSpan> {
    while (start < end) {
      const batch = await this.#call('read', signal, () => this.#connection.read(partition, { start, end }));
      if (!batch) {
        const message = `Offset ${start} of partition ${partition} has left ${this.location}`;
        throw new KeyGroupsError('CORRUPT', message);
      }
      if (!Array.isArray(batch.records) || !(batch.end > start && batch.end <= end))
        throw this.#wrongResult('read', 'records, and an end within the span');
      yield { ...batch, start };
      start = batch.end;
      await nextTurn();
    }
  }

  get commitLogId(): string | undefined {
    return this.#connection.commitLog?.id;
  }

  reaches(offset: number, signal: AbortSignal | undefined): Promise<boolean> {
    return this.#call('read', signal, () => this.#connection.commitLog!.reaches(offset));
  }

  fence(producerId: string, signal: AbortSignal | undefined): Promise<number> {
    return this.#call('fence the writer of', signal, () => this.#connection.commitLog!.fence(producerId));
  }

  async truncate(partition: number, offset: number): Promise<void> {
    await this.#call('truncate', undefined, async () => this.#connection.truncate?.(partition, offset));
  }

  /** Never rejects, since a failure to close loses nothing. */
  async close(): Promise<void> {
    await this.#call('close', undefined, () => this.#connection.close()).catch(() => {});
  }

  #call<T>(doing: string, signal: AbortSignal | undefined, call: () => Promise<T>): Promise<T> {
    return callOn(this.#changelog, `${doing} ${this.location}`, signal, call);
  }

  #span(call: string, span: OffsetSpan | undefined, minLength: number): OffsetSpan {
    const { start, end } = span ?? {};
    if (isCount(start) && isCount(end) && end - start >= minLength) return { start, end };
    throw this.#wrongResult(call, 'a span of offsets');
  }

  #wrongResult(call: string, expected: string): Error {
    return invalid(`${call} of ${this.location} gave a wrong result; make it give ${expected}`);
  }
}
