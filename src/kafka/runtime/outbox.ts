// Emitted records wait in the partition's own state, so a checkpoint holds them together with the changes and
// offsets that led to them. They are stored in numbered chunks, and only the open chunk is in memory.
import { LocalBackend } from '../../backend/backend.js';
import { KeyGroupsError } from '../../base/errors.js';
import type { Keyspace } from '../../rows/keyspace.js';
import { NEVER, payloadAt } from '../../rows/stored-value.js';
import { nonce } from '../../format/objects.js';
import type { Backend, ValueState } from '../../index.js';
import { pack, unpack } from '../../state/msgpack.js';
import { copyScratch, StateKeys } from '../../state/stored-key.js';
import { RecordWriter } from './outbox-records.js';
import type { Ownership } from './ownership.js';
import type { EmittedRecord } from './options.js';

export const OUTBOX_STATE = 'keygroups:outbox';
/** Its key for the `Span`. The chunks' keys are their numbers. */
const SPAN_KEY = 'span';

const CHUNK_BYTES = 64 * 1024;

/** The chunks `[start, end)` are in the outbox. Those before were sent. */
interface Span {
  readonly start: number;
  readonly end: number;
}

export interface Chunk {
  /**
   * Drawn each time the partition is opened. Numbers are used again in a new store, or after a return to an
   * earlier checkpoint, so only the two together tell one chunk from all others.
   */
  readonly writer: string;
  /** The producer that sends it. A job that has another group or topics by then must ask this one what was sent. */
  readonly producerId: string;
  readonly topic: string;
  readonly records: Buffer;
}

export function outboxSpan(backend: Backend): Span {
  const stored = hasOutbox(backend) ? backend.value<Span>(OUTBOX_STATE).get(SPAN_KEY) : undefined;
  return stored ?? { start: 0, end: 0 };
}

/** After a lazy restore, `outboxSpan` would otherwise block the thread, and fail if the store does. */
export async function loadOutboxSpan(backend: Backend): Promise<void> {
  if (backend.restored.lazy && hasOutbox(backend)) await backend.ready([SPAN_KEY]);
}

/** Opening the state would list it, in a job that may never emit. */
function hasOutbox(backend: Backend): boolean {
  return backend.states().some(({ name }) => name === OUTBOX_STATE);
}

export class Outbox implements Span {
  start: number;
  end: number;
  readonly #backend: Backend;
  /** Chunks are ordinary values of the state, but go past the row cache, which they would fill. */
  readonly #keyspace: Keyspace;
  readonly #keys: StateKeys;
  readonly #origin: Omit<Chunk, 'records'>;
  readonly #open = new RecordWriter();

  constructor({ settings, name }: Ownership, backend: Backend) {
    ({ start: this.start, end: this.end } = outboxSpan(backend));
    this.#backend = backend;
    this.#keyspace = LocalBackend.keyspaceOf(backend);
    this.#keys = new StateKeys(OUTBOX_STATE, 'value', backend.keyGroups, backend.range);
    this.#origin = { writer: nonce(), producerId: `${settings.group}.output.${name}`, topic: settings.topic };
  }

  get isEmpty(): boolean {
    return this.start === this.end && this.#open.length === 0;
  }

  add(record: EmittedRecord): void {
    this.#open.write(record);
    if (this.#open.length >= CHUNK_BYTES) this.seal();
  }

  /** Moves the open chunk into the state. Call it before every cut. */
  seal(): void {
    if (this.#open.length === 0) return;
    const number = this.end++;
    this.#saveSpan();
    const payload = pack({ ...this.#origin, records: this.#open.take() });
    this.#keyspace.putUncached(this.#storedKey(number), payload, NEVER);
  }

  chunk(number: number): Chunk {
    const stored = this.#keyspace.getUncached(this.#storedKey(number));
    if (stored) return unpack(stored, payloadAt(stored, 0), stored.length) as Chunk;
    throw new KeyGroupsError(
      'CORRUPT',
      `Output that was not sent yet is missing from the state ${OUTBOX_STATE}; restore an earlier checkpoint, or drop that state to go on without it`,
    );
  }

  discardBefore(number: number): void {
    while (this.start < number) this.#state.delete(this.start++);
    this.#saveSpan();
  }

  get #state(): ValueState<Span> {
    return this.#backend.value(OUTBOX_STATE);
  }

  #storedKey(number: number): Buffer {
    return copyScratch(this.#keys.write(number));
  }

  #saveSpan(): void {
    this.#state.set(SPAN_KEY, { start: this.start, end: this.end });
  }
}
