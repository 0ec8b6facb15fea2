// Sends one request to S3: watches it for stalls, tries it again, and says what a failure means.
import type { IncomingMessage } from 'node:http';
import { Readable } from 'node:stream';
import type * as S3 from '@aws-sdk/client-s3';
import { onAbort, untilAborted } from '../../base/abort.js';
import { backoffMs, retry } from '../../base/waiting.js';
import { publish } from '../../base/diagnostics.js';
import { foreign, isBug, typed, KeyGroupsError, messageOf, type ErrorCode } from '../../base/errors.js';
import type { Access, S3Settings } from './client.js';
import { readDirectly, type Route } from './direct.js';

/** What one call on a store needs to send its requests. */
export interface S3Call extends Access, Pick<S3Settings, 'bucket' | 'maxAttempts' | 'stallTimeoutMs'> {
  readonly location: string;
  /** Completes "Could not …". */
  readonly action: string;
  readonly signal: AbortSignal | undefined;
}

/** The parts that are used here of the SDK's request and response, as they are on the wire. */
export interface HttpRequest {
  readonly protocol: string;
  readonly hostname: string;
  readonly port?: number | undefined;
  readonly path: string;
  readonly headers: Record<string, string>;
  body?: unknown;
}

export interface HttpResponse {
  readonly statusCode: number;
  readonly headers: Record<string, string | undefined>;
  readonly body: unknown;
}

type Inputs = S3.ServiceInputTypes;
type Outputs = S3.ServiceOutputTypes;
type Command<Input extends Inputs, Output extends Outputs> = S3.$Command<
  Input,
  Output,
  S3.S3ClientResolvedConfig,
  Inputs,
  Outputs
>;

/** A request body goes out in slices of this size, and each one that the socket takes is progress. */
const SLICE_BYTES = 256 * 1024;

/** The SDK takes any 200 for success, even a page that a gateway sends in S3's place. */
export const NOT_FROM_S3 = "the reply is not S3's, and may be a gateway's page";

/** Sends a command once, for a reply without a streamed body. `proof` is a field that shows it to be S3's. */
export async function sendOnce<Input extends Inputs, Output extends Outputs>(
  call: S3Call,
  command: Command<Input, Output>,
  proof?: keyof Output,
): Promise<Output> {
  const exchange = new Exchange(call);
  try {
    const output = await exchange.send(command);
    if (proof && output[proof] === undefined && !output.$metadata.requestId) throw new Error(NOT_FROM_S3);
    return output;
  } finally {
    exchange.close();
  }
}

/** One request and its reply, which fail if the call is aborted or if they stop making progress. */
export class Exchange {
  readonly #client: S3Call['client'];
  readonly #controller = new AbortController();
  readonly #timer: NodeJS.Timeout;
  readonly #stopWatching: () => void;
  /** The reply's body, and the stream in which the SDK wraps it to verify a checksum. */
  readonly #bodies = new Set<Readable>();
  #isWaiting = false;

  constructor({ client, stallTimeoutMs, signal }: S3Call) {
    this.#client = client;
    this.#timer = setTimeout(() => {
      if (this.#isWaiting) this.#fail(new Error(`no progress for ${stallTimeoutMs} ms`));
    }, stallTimeoutMs);
    this.#stopWatching = onAbort(signal, () => this.#fail(signal?.reason));
  }

  async send<Input extends Inputs, Output extends Outputs>(command: Command<Input, Output>): Promise<Output> {
    const client = await this.#client();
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
        const request = args.request as HttpRequest;
        if (request.body instanceof Uint8Array && request.body.length > SLICE_BYTES) {
          request.body = Readable.from(this.#slices(request.body), { highWaterMark: 1 });
        }
        const result = this.#adoptBody(await next(args));
        // MinIO closes the socket after a 412 without saying so, and the next request on it would fail.
        // So it is ended before the body is read, which would free it for reuse.
        const { statusCode, body } = result.response as HttpResponse;
        if (statusCode === 412) (body as Partial<IncomingMessage> | undefined)?.socket?.end();
        return result;
      },
      { step: 'deserialize', priority: 'low' },
    );
    // Passing options also turns off `cacheMiddleware`, which would reuse an earlier command's middleware.
    return this.#await((abortSignal) => client.send(command, { abortSignal }));
  }

  /** Makes a read without the SDK. */
  read(route: Route, key: string, range: string | undefined): Promise<HttpResponse> {
    return this.#await(
      async (signal) => this.#adoptBody({ response: await readDirectly(route, key, range, signal) }).response,
    );
  }

  async #await<T>(send: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const { signal } = this.#controller;
    signal.throwIfAborted();
    try {
      return await this.watch(untilAborted(send(signal), signal));
    } catch (error) {
      this.#fail(error); // A server may answer before it has read the whole request.
      throw foreign(error);
    }
  }

  /** Time counts towards a stall only while a step is watched: a slow reader is no stall. */
  async watch<T>(step: Promise<T>): Promise<T> {
    this.#isWaiting = true;
    this.#timer.refresh();
    try {
      return await step;
    } finally {
      this.#isWaiting = false;
    }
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
    const { body } = result.response as HttpResponse;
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

/** Calls `attempt`, which is told its number from 1, until it succeeds. Fails only with a typed error. */
export function withRetries<T>(call: S3Call, attempt: (number: number) => Promise<T>): Promise<T> {
  return retry(attempt, (error, failures) => waitMsAfter(call, error, failures), { signal: call.signal });
}

/** Throws if there should be no further attempt. */
function waitMsAfter({ location, action, maxAttempts }: S3Call, error: unknown, attempt: number): number {
  const doing = `${action} in ${location}`;
  if (error instanceof KeyGroupsError || isBug(error)) throw typed(error, doing);
  const isLast = attempt >= maxAttempts;
  const refusal = refusalIn((error ?? {}) as SdkError);
  if (refusal && (isLast || !refusal.mayPass)) throw failure(refusal.code, doing, error, refusal.remedy);
  if (isLast) {
    const attempts = attempt === 1 ? '1 attempt' : `${attempt} attempts`;
    throw failure('UNAVAILABLE', doing, error, `${attempts} failed; check the endpoint, or retry later`);
  }
  const delayMs = backoffMs(attempt);
  publish('keygroups:retry', { store: location, action, attempt, delayMs, error });
  return delayMs;
}

interface SdkError {
  name?: string;
  code?: string;
  $metadata?: { httpStatusCode?: number; clockSkewCorrected?: boolean };
}

const TRANSIENT_STATUSES = [408, 409, 429];
/** These come with a 400 or 403, but blame the transfer and not the request. */
const TRANSIENT_NAMES =
  /^(RequestTimeout|RequestTimeTooSkewed|IncompleteBody|BadDigest|XAmzContent\w+Mismatch|SlowDown\w*|Throttling\w*)$/;
const CREDENTIAL_NAMES = /^(InvalidAccessKeyId|SignatureDoesNotMatch|InvalidToken(Id)?)$/;
const EXPIRED_NAMES = /^(ExpiredToken(Exception)?|TokenRefreshRequired)$/;
const REGION_NAMES = /^(PermanentRedirect|AuthorizationHeaderMalformed|IllegalLocationConstraintException)$/;
const ENDPOINT_CODES = /CERT|^(ERR_INVALID_URL|ERR_INVALID_PROTOCOL|UNABLE_TO_VERIFY_LEAF_SIGNATURE)$/;
const NO_CREDENTIALS =
  'there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile';

export function statusOf(error: unknown): number | undefined {
  return (error as SdkError | undefined)?.$metadata?.httpStatusCode;
}

export function isNamed(error: unknown, name: string): boolean {
  return (error as SdkError | undefined)?.name === name;
}

export function failure(code: ErrorCode, doing: string, cause: unknown, remedy: string): KeyGroupsError {
  // Node reports a refusal on each of a host's addresses as one error that has a code but no message.
  const detail = messageOf(cause).split('\n')[0] || (cause as SdkError).code;
  return new KeyGroupsError(code, `Could not ${doing} (${detail}): ${remedy}`, { cause });
}

interface Refusal {
  code: ErrorCode;
  remedy: string;
  /** It is worth retrying before the settings are blamed. */
  mayPass?: boolean;
}

/** Undefined for an outage. */
function refusalIn(error: SdkError): Refusal | undefined {
  const { name = '', code = '' } = error;
  const status = statusOf(error) ?? 0;
  const wrongSetting = (remedy: string, mayPass = false): Refusal => ({ code: 'INVALID', remedy, mayPass });
  if (TRANSIENT_NAMES.test(name) || error.$metadata?.clockSkewCorrected) return undefined;
  if (name === 'NoSuchBucket')
    return { code: 'NOT_FOUND', remedy: 'the bucket is missing; check its name, or create it' };
  if (name === 'NoSuchUpload')
    return { code: 'UNAVAILABLE', remedy: 'the upload was aborted on the server; retry later' };
  // The SDK also says this when the provider has only timed out.
  if (name === 'CredentialsProviderError') return wrongSetting(NO_CREDENTIALS, true);
  // A session token can expire just before the SDK renews it.
  if (EXPIRED_NAMES.test(name))
    return wrongSetting('the credentials have expired; renew the session token', true);
  if (CREDENTIAL_NAMES.test(name))
    return wrongSetting(
      'the credentials were refused; check the access key, its secret and any session token',
    );
  if (name === 'AccessDenied' || status === 401 || status === 403)
    return wrongSetting(
      'access is denied; check the credentials and their permissions, s3:ListBucket included',
    );
  // S3 answers 307 while a new bucket's DNS name spreads.
  if (REGION_NAMES.test(name) || status === 307)
    return wrongSetting("set AWS_REGION, or the client's region, to the bucket's", status === 307);
  if (name === 'EndpointError' || ENDPOINT_CODES.test(code) || messageOf(error) === 'Region is missing')
    return wrongSetting('check the endpoint, its certificate and the region');
  if (status === 501)
    return { code: 'UNSUPPORTED', remedy: 'use a server that implements this, and conditional writes' };
  if (status >= 300 && status < 500 && !TRANSIENT_STATUSES.includes(status))
    return wrongSetting(`the server answered ${status}; check the endpoint, the bucket and the prefix`);
  return undefined;
}
