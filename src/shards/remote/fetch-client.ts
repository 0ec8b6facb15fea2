// A read is synchronous, so when it needs the store, another thread has to do the fetching. This is the backend's
// side: a client for each restore, and the thread's lifetime.
import { getDefaultResultOrder } from 'node:dns';
import { getDefaultAutoSelectFamily } from 'node:net';
import tls from 'node:tls';
import { MessageChannel, type MessagePort, receiveMessageOnPort, Worker } from 'node:worker_threads';
import { type DiagnosticEvents, publish } from '../../base/diagnostics.js';
import { backendClosed, KeyGroupsError, messageOf } from '../../base/errors.js';
import { fileOf, type WorkerFailure } from '../../base/worker-pool.js';
import type { DownloadList } from '../../files/download.js';
import type { StoreRecipe } from '../../store/object-store.js';
import type { FetchCalls } from './fetch-thread.js';

/** How long the store may send nothing before whatever waits for it fails. */
export const PATIENCE_MS = 20_000;
const WAIT_MS = 1000;
const IDLE_MS = 60_000;

type ResultOf<M extends keyof FetchCalls> = Awaited<ReturnType<FetchCalls[M]>>;

export interface FetchSetup extends DownloadList {
  readonly recipe: StoreRecipe;
  readonly patienceMs: number;
}

/** The first message of a restore. The rest go through its ports. */
export interface Connection {
  readonly setup: FetchSetup;
  /** Carries all requests, so they arrive in order, and the replies that are awaited. */
  readonly port: MessagePort;
  /** Carries the replies for a thread that is blocked. */
  readonly blockedPort: MessagePort;
  /** Rises with each reply on `blockedPort`, and every second while the fetch thread lives. */
  readonly pulse: Int32Array;
}

export interface Request {
  readonly id: number;
  readonly method: keyof FetchCalls;
  readonly args: unknown[];
  readonly blocked: boolean;
}

export interface Reply {
  readonly id: number;
  readonly result?: unknown;
  readonly failure?: WorkerFailure;
}

/** Makes one restore's calls on the fetch thread, either awaiting them or blocking on them. */
export class FetchClient {
  readonly #thread: FetchThread;
  readonly #port: MessagePort;
  readonly #blockedPort: MessagePort;
  readonly #pulse = new Int32Array(new SharedArrayBuffer(4));
  readonly #pending = new Map<number, (error: unknown, result?: unknown) => void>();
  #ended: KeyGroupsError | undefined;
  #lastId = 0;

  constructor(setup: FetchSetup) {
    const [awaited, blocked] = [new MessageChannel(), new MessageChannel()];
    this.#port = awaited.port1;
    this.#blockedPort = blocked.port1;
    this.#port
      .on('message', (reply: Reply) => this.#pending.get(reply.id)?.(errorIn(reply), reply.result))
      .unref();
    this.#thread = fetchThreadFor(setup.recipe);
    const connection: Connection = {
      setup,
      port: awaited.port2,
      blockedPort: blocked.port2,
      pulse: this.#pulse,
    };
    this.#thread.worker.postMessage(connection, [awaited.port2, blocked.port2]);
    this.#thread.clients.add(this);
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

  download(fileIds: readonly string[]): Promise<void> {
    return this.call('download', fileIds);
  }

  /** Keeps the process alive while someone awaits `work`. Downloads alone do not. */
  async holding<T>(work: Promise<T>): Promise<T> {
    if (this.#thread.holds++ === 0) this.#thread.worker.ref();
    try {
      return await work;
    } finally {
      if (--this.#thread.holds === 0) this.#thread.worker.unref();
    }
  }

  /** Holds the event loop until the call is done. */
  block<M extends keyof FetchCalls>(method: M, ...args: Parameters<FetchCalls[M]>): ResultOf<M> {
    const id = this.#send(method, args, true);
    // A blocked thread hears no event, so only silence tells it that the other one has died.
    for (let silentMs = 0; silentMs < PATIENCE_MS;) {
      const seen = Atomics.load(this.#pulse, 0);
      const reply = receiveMessageOnPort(this.#blockedPort)?.message as Reply | undefined;
      if (reply?.id === id && reply.failure) throw errorIn(reply);
      if (reply?.id === id) return reply.result as ResultOf<M>;
      if (!reply)
        silentMs = Atomics.wait(this.#pulse, 0, seen, WAIT_MS) === 'timed-out' ? silentMs + WAIT_MS : 0;
    }
    const message = 'The thread that fetches restored files does not answer; retry, or reopen the backend';
    throw new KeyGroupsError('UNAVAILABLE', message);
  }

  /** Resolves when the fetch thread has let go of everything. */
  async close(): Promise<void> {
    await this.holding(this.call('stop')).catch(() => {}); // It only fails if the thread is gone.
    this.end(backendClosed());
  }

  /** Fails every call, pending or to come. */
  end(error: KeyGroupsError): void {
    this.#ended ??= error;
    for (const settle of this.#pending.values()) settle(error);
    this.#port.close();
    this.#blockedPort.close();
    this.#thread.clients.delete(this);
    this.#thread.idleTimer.refresh();
  }

  #send(method: keyof FetchCalls, args: unknown[], blocked: boolean): number {
    if (this.#ended) throw this.#ended;
    this.#port.postMessage({ id: ++this.#lastId, method, args, blocked } satisfies Request);
    return this.#lastId;
  }
}

function errorIn({ failure }: Reply): KeyGroupsError | undefined {
  return failure && new KeyGroupsError(failure.code, failure.message);
}

/** How a thread reaches the network. Node keeps these for each thread, so the fetch thread has to be told. */
export interface ThreadSettings {
  readonly env: Record<string, string | undefined>;
  readonly certificates: string[] | undefined;
  readonly tls: Pick<
    typeof tls,
    'DEFAULT_CIPHERS' | 'DEFAULT_ECDH_CURVE' | 'DEFAULT_MIN_VERSION' | 'DEFAULT_MAX_VERSION'
  >;
  readonly addressOrder: ReturnType<typeof getDefaultResultOrder>;
  readonly autoSelectFamily: boolean;
}

/** What Node has from 22.19 on. Before that, a thread cannot change its certificates. */
export interface DefaultCertificates {
  getCACertificates?(type: 'default'): string[];
  setDefaultCACertificates?(certificates: string[]): void;
}

function settingsFor(awsEnv: Record<string, string>): ThreadSettings {
  const { DEFAULT_CIPHERS, DEFAULT_ECDH_CURVE, DEFAULT_MIN_VERSION, DEFAULT_MAX_VERSION } = tls;
  const others = Object.entries(process.env).filter(([name]) => !name.startsWith('AWS_'));
  return {
    env: { ...Object.fromEntries(others), ...awsEnv },
    certificates: (tls as DefaultCertificates).getCACertificates?.('default'),
    tls: { DEFAULT_CIPHERS, DEFAULT_ECDH_CURVE, DEFAULT_MIN_VERSION, DEFAULT_MAX_VERSION },
    addressOrder: getDefaultResultOrder(),
    autoSelectFamily: getDefaultAutoSelectFamily(),
  };
}

/** It serves all the backends of this thread: it takes a while to start. */
interface FetchThread {
  readonly worker: Worker;
  readonly clients: Set<FetchClient>;
  /** Ends the thread unless it has clients. */
  readonly idleTimer: NodeJS.Timeout;
  holds: number;
}

/** By their settings. Only S3 has any. */
const threads = new Map<string, FetchThread>();

/** Starts the thread for this store, unless it runs. */
export function fetchThreadFor(recipe: StoreRecipe): FetchThread {
  const settings = 'env' in recipe ? settingsFor(recipe.env) : undefined;
  const key = JSON.stringify(settings ?? null);
  const thread = threads.get(key) ?? startThread(key, settings);
  threads.set(key, thread);
  thread.idleTimer.refresh();
  return thread;
}

function startThread(key: string, settings: ThreadSettings | undefined): FetchThread {
  const clients = new Set<FetchClient>();
  const worker = new Worker(fileOf('fetch'), {
    env: settings?.env,
    workerData: settings,
    execArgv: [], // The caller's flags, such as --input-type, can stop a worker from starting.
    resourceLimits: { maxYoungGenerationSizeMb: 16 },
  });
  const forget = (): void => {
    if (threads.get(key)?.worker === worker) threads.delete(key);
  };
  let cause: unknown = 'it was stopped';
  worker
    .on('message', (event: DiagnosticEvents['keygroups:retry']) => publish('keygroups:retry', event))
    .on('error', (error) => (cause = error))
    .on('exit', () => {
      forget();
      const message = `The thread that fetches restored files ended: ${messageOf(cause)}; reopen the backend`;
      for (const client of clients) client.end(new KeyGroupsError('UNAVAILABLE', message, { cause }));
    })
    .unref();
  const endIfIdle = (): void => {
    if (clients.size > 0) return;
    forget();
    void worker.terminate();
  };
  return { worker, clients, idleTimer: setTimeout(endIfIdle, IDLE_MS).unref(), holds: 0 };
}
