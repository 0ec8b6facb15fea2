import { MessageChannel, type MessagePort, receiveMessageOnPort } from 'node:worker_threads';
import { backendClosed, KeyGroupsError } from '../../base/errors.js';
import { FetchThread } from './fetch-thread.js';
import {
  type FetchCalls,
  type FetchSetup,
  PATIENCE_MS,
  type Reply,
  type Request,
  type ResultOf,
} from './protocol.js';

const WAIT_MS = 1000;

/** Makes one restore's calls on the fetch thread, either awaiting them or blocking on them. */
export class FetchClient {
  readonly #thread: FetchThread;
  readonly #port: MessagePort;
  readonly #blockedPort: MessagePort;
  readonly #bell = new Int32Array(new SharedArrayBuffer(4));
  readonly #pending = new Map<number, (error: unknown, result?: unknown) => void>();
  readonly #disconnect: () => void;
  #ended: KeyGroupsError | undefined;
  #lastId = 0;

  constructor(setup: FetchSetup) {
    const [awaited, blocked] = [new MessageChannel(), new MessageChannel()];
    this.#port = awaited.port1;
    this.#blockedPort = blocked.port1;
    this.#port
      .on('message', (reply: Reply) => this.#pending.get(reply.id)?.(errorIn(reply), reply.result))
      .unref();
    this.#thread = FetchThread.for(setup.recipe);
    this.#disconnect = this.#thread.connect(
      { setup, port: awaited.port2, blockedPort: blocked.port2, bell: this.#bell },
      (error) => this.#end(error),
    );
  }

  /** Whether no call can succeed any more. */
  get hasEnded(): boolean {
    return this.#ended !== undefined;
  }

  /** The process may exit before this settles, unless it is passed to `holding`. */
  call<M extends keyof FetchCalls>(method: M, ...args: Parameters<FetchCalls[M]>): Promise<ResultOf<M>> {
    return new Promise((resolve, reject) => {
      const id = this.#send(method, args, false);
      this.#pending.set(id, (error, result) => {
        this.#pending.delete(id);
        if (error) reject(error);
        else resolve(result as ResultOf<M>);
      });
    });
  }

  holding<T>(work: Promise<T>): Promise<T> {
    return this.#thread.holding(work);
  }

  /** Holds the event loop until the call is done. */
  block<M extends keyof FetchCalls>(method: M, ...args: Parameters<FetchCalls[M]>): ResultOf<M> {
    const id = this.#send(method, args, true);
    // A blocked thread hears no event, so only silence tells it that the other one has died.
    for (let silentMs = 0; silentMs < PATIENCE_MS;) {
      const rung = Atomics.load(this.#bell, 0);
      const reply = receiveMessageOnPort(this.#blockedPort)?.message as Reply | undefined;
      if (reply?.id === id && reply.failure) throw errorIn(reply);
      if (reply?.id === id) return reply.result as ResultOf<M>;
      if (!reply)
        silentMs = Atomics.wait(this.#bell, 0, rung, WAIT_MS) === 'timed-out' ? silentMs + WAIT_MS : 0;
    }
    const message = 'The thread that fetches restored files does not answer; retry, or reopen the backend';
    throw new KeyGroupsError('UNAVAILABLE', message);
  }

  /** Resolves when the fetch thread has let go of everything. */
  async close(): Promise<void> {
    await this.holding(this.call('stop')).catch(() => {}); // It only fails if the thread is gone.
    this.#end(backendClosed());
  }

  #send(method: keyof FetchCalls, args: unknown[], blocked: boolean): number {
    if (this.#ended) throw this.#ended;
    this.#port.postMessage({ id: ++this.#lastId, method, args, blocked } satisfies Request);
    return this.#lastId;
  }

  #end(error: KeyGroupsError): void {
    this.#ended ??= error;
    for (const settle of this.#pending.values()) settle(error);
    this.#port.close();
    this.#blockedPort.close();
    this.#disconnect();
  }
}

function errorIn({ failure }: Reply): KeyGroupsError | undefined {
  return failure && new KeyGroupsError(failure.code, failure.message);
}
