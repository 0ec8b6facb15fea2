import { Readable } from 'node:stream';
import type {
  $Command,
  S3Client,
  S3ClientResolvedConfig,
  ServiceInputTypes,
  ServiceOutputTypes,
} from '@aws-sdk/client-s3';
import { onAbort, untilAborted } from '../../base/abort.js';
import { foreign } from '../../base/errors.js';
import type { Sdk } from './client.js';

/** What one call on a store needs to send its requests. */
export interface S3Call {
  readonly sdk: Sdk;
  readonly client: S3Client;
  readonly bucket: string;
  readonly location: string;
  readonly maxAttempts: number;
  readonly stallTimeoutMs: number;
  /** Completes "Could not …". */
  readonly action: string;
  readonly signal: AbortSignal | undefined;
}

type Command<Input extends ServiceInputTypes, Output extends ServiceOutputTypes> = $Command<
  Input,
  Output,
  S3ClientResolvedConfig,
  ServiceInputTypes,
  ServiceOutputTypes
>;

/** A request body goes out in slices of this size, and each one that the socket takes is progress. */
const SLICE_BYTES = 256 * 1024;

/** Sends a command once, for a reply without a streamed body. */
export async function sendOnce<Input extends ServiceInputTypes, Output extends ServiceOutputTypes>(
  call: S3Call,
  command: Command<Input, Output>,
): Promise<Output> {
  const exchange = new Exchange(call);
  try {
    return await exchange.send(command);
  } finally {
    exchange.close();
  }
}

/** One request and its reply, which fail if the call is aborted or if they stop making progress. */
export class Exchange {
  readonly #client: S3Client;
  readonly #controller = new AbortController();
  readonly #timer: NodeJS.Timeout;
  readonly #stopWatching: () => void;
  /** The reply's body, and the stream in which the SDK wraps it to verify a checksum. */
  readonly #bodies = new Set<Readable>();
  #isWaiting = true;

  constructor({ client, stallTimeoutMs, signal }: S3Call) {
    this.#client = client;
    this.#timer = setTimeout(() => {
      if (this.#isWaiting) this.#fail(new Error(`no progress for ${stallTimeoutMs} ms`));
    }, stallTimeoutMs);
    this.#stopWatching = onAbort(signal, () => this.#fail(signal?.reason));
  }

  async send<Input extends ServiceInputTypes, Output extends ServiceOutputTypes>(
    command: Command<Input, Output>,
  ): Promise<Output> {
    const abortSignal = this.#controller.signal;
    abortSignal.throwIfAborted();
    const stack = command.middlewareStack;
    // Replaces the SDK's retries for this command alone. They would multiply ours, and hide a lost reply.
    stack.add((next) => next, {
      name: 'retryMiddleware',
      step: 'finalizeRequest',
      priority: 'high',
      override: true,
    });
    stack.add((next) => async (args) => this.#adoptBody(await next(args)), {
      step: 'deserialize',
      priority: 'high',
    });
    // This runs last, so the body is signed and checksummed as plain bytes before it becomes a stream.
    stack.add(
      (next) => async (args) => {
        const request = args.request as { body?: unknown };
        if (request.body instanceof Uint8Array && request.body.length > SLICE_BYTES) {
          request.body = Readable.from(this.#slices(request.body), { highWaterMark: 1 });
        }
        return this.#adoptBody(await next(args));
      },
      { step: 'deserialize', priority: 'low' },
    );
    try {
      // Passing options also turns off `cacheMiddleware`, which would reuse an earlier command's middleware.
      return await untilAborted(this.#client.send(command, { abortSignal }), abortSignal);
    } catch (error) {
      this.#fail(error); // A server may answer before it has read the whole request.
      throw foreign(error);
    } finally {
      this.#isWaiting = false;
    }
  }

  /** Time counts towards a stall only between `startWaiting` and `stopWaiting`: a slow reader is no stall. */
  startWaiting(): void {
    this.#isWaiting = true;
    this.#timer.refresh();
  }

  stopWaiting(): void {
    this.#isWaiting = false;
  }

  /** Frees the connection: for reuse if the reply was read to its end, and otherwise by closing it. */
  close(): void {
    clearTimeout(this.#timer);
    this.#stopWatching();
    for (const body of this.#bodies) if (!body.readableEnded) body.destroy();
  }

  #fail(reason: unknown): void {
    for (const body of this.#bodies) if (!body.readableEnded) body.destroy(reason as Error);
    this.#controller.abort(reason);
  }

  #adoptBody<Result extends { response: unknown }>(result: Result): Result {
    const { body } = result.response as { body?: unknown };
    if (body instanceof Readable) {
      body.on('error', foreign); // Without a listener, an error before the first read crashes the process.
      this.#bodies.add(body);
      if (this.#controller.signal.aborted) body.destroy();
    }
    this.#timer.refresh();
    return result;
  }

  *#slices(bytes: Uint8Array): Generator<Uint8Array> {
    for (let start = 0; start < bytes.length; start += SLICE_BYTES) {
      this.#timer.refresh();
      yield bytes.subarray(start, start + SLICE_BYTES);
    }
  }
}
