import { randomUUID } from 'node:crypto';
import { Readable } from 'node:stream';
import type { GetObjectCommandInput, GetObjectCommandOutput, CompletedPart } from '@aws-sdk/client-s3';
import { untilAborted, onAbort } from '../../base/abort.js';
import { publish } from '../../base/diagnostics.js';
import { invalid, messageOf, typed } from '../../base/errors.js';
import { inTaskGroup } from '../../base/task-group.js';
import { chunksOf } from '../bodies.js';
import type { ByteRange } from '../object-store.js';
import {
  failure,
  isNamed,
  statusOf,
  Exchange,
  type S3Call,
  backOff,
  withRetries,
  sendOnce,
} from './request.js';

interface Reply {
  readonly exchange: Exchange;
  readonly output: GetObjectCommandOutput;
  readonly chunks: AsyncIterator<Uint8Array>;
}

/**
 * An object's bytes, or those in `range`, or undefined if there is no such object. A transfer that breaks
 * resumes where it stopped.
 */
export async function download(
  call: S3Call,
  key: string,
  range?: ByteRange,
): Promise<AsyncIterable<Uint8Array> | undefined> {
  const doing = `${call.action} in ${call.location}`;

  /** Asks for all but the first `skipped` of the bytes. */
  async function requestRest(skipped: number, version?: string): Promise<Reply> {
    const start = (range?.start ?? 0) + skipped;
    const Range = range || skipped > 0 ? `bytes=${start}-${range ? range.end - 1 : ''}` : undefined;
    const reply = await request(call, { Key: key, Range });
    // If-Match would not do: SeaweedFS answers it alike for a replaced object and a deleted one.
    const isSame = version === undefined || reply.output.ETag === version;
    if (isSame && (!Range || reply.output.ContentRange?.startsWith(`bytes ${start}-`))) return reply;
    reply.exchange.close();
    if (isSame) throw new Error('the server ignored a request for a range');
    throw failure('UNAVAILABLE', doing, new Error('its ETag changed'), 'it was replaced meanwhile; retry');
  }

  const first = await withRetries(call, () =>
    requestRest(0).catch((error: unknown) => {
      if (isNamed(error, 'NoSuchKey')) return undefined; // Other kinds of 404 say nothing about the object.
      if (statusOf(error) === 416) return 'past the end' as const;
      throw error;
    }),
  );
  if (!first) return undefined;
  if (first === 'past the end') return Readable.from([]);

  const { ContentLength: size, ETag: version } = first.output;
  let reply: Reply | undefined = first;
  let position = 0;
  let isReleased = false;

  function resume(): Promise<Reply> {
    return requestRest(position, version).catch((error: unknown) => {
      if (isNamed(error, 'NoSuchKey')) {
        throw failure('NOT_FOUND', doing, error, 'it was deleted meanwhile; choose a retained checkpoint');
      }
      if (statusOf(error) === 416)
        throw failure('UNAVAILABLE', doing, error, 'it was replaced by a shorter one; retry');
      throw error;
    });
  }

  // Attempts are counted for each chunk, so a transfer that keeps advancing never runs out of them.
  async function read(): Promise<Uint8Array | undefined> {
    for (let attempt = 1; !isReleased; attempt++) {
      try {
        reply ??= await resume();
        if (isReleased) break;
        reply.exchange.startWaiting();
        const next = await reply.chunks.next();
        reply.exchange.stopWaiting();
        if (next.done && position < (size ?? 0)) throw new Error('the reply ended early');
        if (next.done) break;
        position += next.value.length;
        return next.value;
      } catch (error) {
        reply?.exchange.close();
        reply = undefined;
        if (messageOf(error).startsWith('Checksum mismatch')) {
          throw failure('CORRUPT', doing, error, 'retry, or restore an earlier checkpoint');
        }
        if (isReleased || position === size) break;
        await backOff(call, attempt, error);
      }
    }
    release(); // Also for a reply that arrived after the caller broke off.
    return undefined;
  }

  function release(): void {
    isReleased = true;
    reply?.exchange.close();
  }

  return chunksOf({ read, release }, call.signal, (error) => typed(error, doing, call.signal));
}

async function request(call: S3Call, input: Omit<GetObjectCommandInput, 'Bucket'>): Promise<Reply> {
  const exchange = new Exchange(call);
  try {
    const output = await exchange.send(new call.sdk.GetObjectCommand({ Bucket: call.bucket, ...input }));
    if (!(output.Body instanceof Readable)) {
      throw invalid(
        `The client of ${call.location} gives no Node streams; use the SDK's default requestHandler`,
      );
    }
    return { exchange, output, chunks: output.Body[Symbol.asyncIterator]() };
  } catch (error) {
    exchange.close();
    throw error;
  }
}

// @aws-sdk/lib-storage is not used: it bounds memory for each upload and not across uploads, and it sends
// its own commands, which rules out our retries, the stall timeout and recognising a lost completion.

const PART_BYTES = 8 * 2 ** 20;
const MAX_PARTS = 10_000;
/** How long a failed `put` waits for its parts to be discarded. A lifecycle rule removes what stays. */
const DISCARD_TIMEOUT_MS = 2000;
/** Object metadata that tells our completed upload from an older object of the same name. */
const NONCE_FIELD = 'keygroups-upload';

export interface Upload {
  readonly key: string;
  readonly size: number;
  /** Throws unless it has exactly `size` bytes. */
  readonly chunks: AsyncIterator<Uint8Array>;
  /** The body can be read only once, so each part stays in memory until it is stored. */
  readonly budget: ByteBudget;
}

interface UploadTarget {
  Bucket: string;
  Key: string;
  UploadId: string | undefined;
}

export async function upload(call: S3Call, source: Upload): Promise<void> {
  if (source.size > PART_BYTES) return uploadInParts(call, source);
  const giveBack = await source.budget.take(source.size, call.signal);
  try {
    const input = { Bucket: call.bucket, Key: source.key, Body: await partReader(source)(source.size) };
    await withRetries(call, () => sendOnce(call, new call.sdk.PutObjectCommand({ ...input })));
  } finally {
    giveBack();
  }
}

async function uploadInParts(call: S3Call, source: Upload): Promise<void> {
  const { sdk } = call;
  const object = { Bucket: call.bucket, Key: source.key };
  const nonce = randomUUID();
  // The SDK adds a CRC-32 to each part under this setting, and S3 wants to be told so beforehand.
  const hasChecksums = (await call.client.config.requestChecksumCalculation()) === 'WHEN_SUPPORTED';
  const { UploadId } = await withRetries(call, () =>
    sendOnce(
      call,
      new sdk.CreateMultipartUploadCommand({
        ...object,
        Metadata: { [NONCE_FIELD]: nonce },
        ChecksumAlgorithm: hasChecksums ? 'CRC32' : undefined,
      }),
    ),
  );
  const target = { ...object, UploadId };
  try {
    const parts = await sendParts(call, target, source);
    if (!hasChecksums) for (const part of parts) delete part.ChecksumCRC32;
    await complete(call, target, parts, nonce);
  } catch (error) {
    await discard(call, target);
    throw error;
  }
}

/** Reads parts in turn and sends them side by side. The first failure stops the rest. */
async function sendParts(call: S3Call, target: UploadTarget, source: Upload): Promise<CompletedPart[]> {
  const partBytes = Math.max(PART_BYTES, Math.ceil(source.size / MAX_PARTS));
  const readPart = partReader(source);
  const parts: CompletedPart[] = [];
  await inTaskGroup(call.signal, async (group) => {
    const partCall = { ...call, signal: group.signal };
    async function send(PartNumber: number, Body: Buffer): Promise<void> {
      const { ETag, ChecksumCRC32 } = await withRetries(partCall, () =>
        sendOnce(partCall, new call.sdk.UploadPartCommand({ ...target, PartNumber, Body })),
      );
      parts[PartNumber - 1] = { PartNumber, ETag, ChecksumCRC32 };
    }
    for (let start = 0, number = 1; start < source.size; start += partBytes, number++) {
      const bytes = Math.min(partBytes, source.size - start);
      const giveBack = await source.budget.take(bytes, group.signal);
      const read = untilAborted(readPart(bytes), group.signal);
      group.run(async () => send(number, await read)).then(giveBack, giveBack);
      await read;
    }
  });
  return parts;
}

function complete(call: S3Call, target: UploadTarget, Parts: CompletedPart[], nonce: string): Promise<void> {
  const { sdk } = call;
  return withRetries(call, async () => {
    try {
      await sendOnce(call, new sdk.CompleteMultipartUploadCommand({ ...target, MultipartUpload: { Parts } }));
    } catch (error) {
      // After a lost reply the upload may be gone because an earlier attempt completed it.
      if (!isNamed(error, 'NoSuchUpload')) throw error;
      const head = new sdk.HeadObjectCommand({ Bucket: target.Bucket, Key: target.Key });
      const stored = await sendOnce(call, head).catch((headError: unknown) => {
        throw statusOf(headError) === 404 ? error : headError;
      });
      if (stored.Metadata?.[NONCE_FIELD] !== nonce) throw error;
    }
  });
}

async function discard(failed: S3Call, target: UploadTarget): Promise<void> {
  const action = `discard the parts of ${target.Key}`;
  const call = { ...failed, action, signal: AbortSignal.timeout(DISCARD_TIMEOUT_MS) };
  try {
    await withRetries(call, () => sendOnce(call, new call.sdk.AbortMultipartUploadCommand({ ...target })));
  } catch (error) {
    if (isNamed((error as Error).cause, 'NoSuchUpload')) return;
    publish('keygroups:background-error', { task: action, where: call.location, error });
  }
}

/** Cuts the body into parts. The last is returned only once the body has ended at the right size. */
function partReader({ chunks, size }: Upload): (bytes: number) => Promise<Buffer> {
  let rest: Uint8Array = new Uint8Array();
  let unreadBytes = size;
  return async (bytes) => {
    const part = Buffer.allocUnsafe(bytes);
    for (let filled = 0; filled < bytes;) {
      if (rest.length === 0) rest = (await chunks.next()).value as Uint8Array;
      const piece = rest.subarray(0, bytes - filled);
      part.set(piece, filled);
      filled += piece.length;
      rest = rest.subarray(piece.length);
    }
    unreadBytes -= bytes;
    if (unreadBytes === 0) while (!(await chunks.next()).done);
    return part;
  };
}

/** Bounds the bytes that are held at once. Requests are served in the order they came. */
export class ByteBudget {
  readonly #limitBytes: number;
  readonly #waiting = new Set<{ bytes: number; grant: () => void }>();
  #usedBytes = 0;

  constructor(limitBytes: number) {
    this.#limitBytes = limitBytes;
  }

  /** Resolves to the function that gives the bytes back. A request above the limit is served alone. */
  take(bytes: number, signal: AbortSignal | undefined): Promise<() => void> {
    return new Promise((resolve, reject) => {
      const grant = (): void => {
        stopWatching();
        resolve(() => {
          this.#usedBytes -= bytes;
          this.#serve();
        });
      };
      const request = { bytes, grant };
      this.#waiting.add(request);
      const stopWatching = onAbort(signal, () => {
        this.#waiting.delete(request);
        reject(signal?.reason);
        this.#serve();
      });
      this.#serve();
    });
  }

  #serve(): void {
    for (const request of this.#waiting) {
      if (this.#usedBytes > 0 && this.#usedBytes + request.bytes > this.#limitBytes) return;
      this.#waiting.delete(request);
      this.#usedBytes += request.bytes;
      request.grant();
    }
  }
}
