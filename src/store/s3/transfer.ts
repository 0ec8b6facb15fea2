// Moves an object's bytes: downloads that resume, and then uploads in parts.
import { randomUUID } from 'node:crypto';
import { Readable } from 'node:stream';
import type { AbortMultipartUploadRequest, CompletedPart } from '@aws-sdk/client-s3';
import { untilAborted } from '../../base/abort.js';
import { publish } from '../../base/diagnostics.js';
import { invalid, messageOf, typed } from '../../base/errors.js';
import { inTaskGroup, type TaskGroup } from '../../base/task-group.js';
import { ByteBudget } from '../../base/waiting.js';
import { chunksOf } from '../bodies.js';
import type { ByteRange } from '../object-store.js';
import { sdk } from './client.js';
import { routeOf } from './direct.js';
import {
  NOT_FROM_S3,
  Exchange,
  failure,
  type HttpRequest,
  type HttpResponse,
  isNamed,
  type S3Call,
  sendOnce,
  statusOf,
  withRetries,
} from './request.js';

interface Reply {
  readonly exchange: Exchange;
  readonly version: string | undefined;
  /** Where in the object the bytes that were asked for end, if the reply says. */
  readonly end: number | undefined;
  readonly chunks: AsyncIterator<Uint8Array>;
}

/**
 * An object's bytes, or those in `range`, or undefined if there is no such object. A transfer that breaks or is cut
 * short resumes where it stopped, since the caller would take missing bytes for damage.
 */
export async function download(
  call: S3Call,
  key: string,
  { range, isChecked }: { range?: ByteRange; isChecked?: boolean | undefined } = {},
): Promise<AsyncIterable<Uint8Array> | undefined> {
  const doing = `${call.action} in ${call.location}`;
  const first = await withRetries(call, () =>
    request(call, key, range, isChecked).catch((error: unknown) => {
      if (isNamed(error, 'NoSuchKey')) return undefined; // Other kinds of 404 say nothing about the object.
      if (statusOf(error) === 416) return 'past the end' as const;
      throw error;
    }),
  );
  if (!first) return undefined;
  if (first === 'past the end') return Readable.from([]);

  const { version } = first;
  let { end } = first;
  let reply: Reply | undefined = first;
  let position = range?.start ?? 0;
  let isReleased = false;

  /** Resolves to undefined if the first reply gave no length, and has turned out to be whole. */
  async function resume(): Promise<Reply | undefined> {
    try {
      return await request(call, key, { start: position, end: range?.end ?? Infinity }, isChecked);
    } catch (error) {
      if (isNamed(error, 'NoSuchKey'))
        throw failure('NOT_FOUND', doing, error, 'it was deleted meanwhile; choose a retained checkpoint');
      if (statusOf(error) !== 416) throw error;
      if (end === undefined) return undefined;
      throw failure('UNAVAILABLE', doing, error, 'it was replaced by a shorter one; retry');
    }
  }

  async function nextChunk(): Promise<Uint8Array | undefined> {
    if (!isReleased) reply ??= await resume();
    if (isReleased || !reply) return dropReply(); // The caller may break off while a reply is on its way.
    // If-Match would not do: SeaweedFS answers it alike for a replaced object and a deleted one.
    if (reply.version !== version)
      throw failure('UNAVAILABLE', doing, new Error('its ETag changed'), 'it was replaced meanwhile; retry');
    end = reply.end;
    const next = await reply.exchange.watch(reply.chunks.next());
    if (next.done) {
      dropReply();
      if (end === undefined) return nextChunk(); // Only asking for more shows that there is none.
      if (position < end) throw new Error('the reply ended early');
      return undefined;
    }
    if (position + next.value.length > (end ?? Infinity)) throw new Error('the reply is too long');
    position += next.value.length;
    return next.value;
  }

  // Attempts are counted for each chunk, so a transfer that keeps advancing never runs out of them.
  const read = (): Promise<Uint8Array | undefined> =>
    withRetries(call, () =>
      nextChunk().catch((error: unknown) => {
        dropReply();
        if (messageOf(error).startsWith('Checksum mismatch'))
          throw failure('CORRUPT', doing, error, 'retry, or restore an earlier checkpoint');
        if (isReleased || position === end) return undefined;
        throw error;
      }),
    );

  function dropReply(): undefined {
    reply?.exchange.close();
    reply = undefined;
  }

  function release(): void {
    isReleased = true;
    dropReply();
  }

  return chunksOf({ read, release }, call.signal, (error) => typed(error, doing, call.signal));
}

async function request(
  call: S3Call,
  key: string,
  range: ByteRange | undefined,
  isChecked = false,
): Promise<Reply> {
  const exchange = new Exchange(call);
  try {
    const wanted = range && `bytes=${range.start}-${range.end === Infinity ? '' : range.end - 1}`;
    const response =
      (isChecked && (await readByRoute(call, exchange, key, wanted))) ||
      (await readBySdk(call, exchange, key, wanted));
    const { headers, body } = response;
    if (!(body instanceof Readable))
      throw invalid(
        `The client of ${call.location} gives no Node streams; use the SDK's default requestHandler`,
      );
    if (/^text\/html/i.test(headers['content-type'] ?? '') || !(headers.etag ?? headers['x-amz-request-id']))
      throw new Error(NOT_FROM_S3);
    return {
      exchange,
      version: headers.etag,
      end: endOf(response, range),
      chunks: body[Symbol.asyncIterator](),
    };
  } catch (error) {
    exchange.close();
    throw error;
  }
}

function endOf({ headers }: HttpResponse, range: ByteRange | undefined): number | undefined {
  const length = headers['content-length'] === undefined ? undefined : Number(headers['content-length']);
  if (!range) return length;
  const [, first, last, size] = /^bytes (\d+)-(\d+)\/(\d+)?/.exec(headers['content-range'] ?? '') ?? [];
  const sentEnd = Number(last) + 1;
  if (Number(first) !== range.start || (length !== undefined && range.start + length !== sentEnd))
    throw new Error('the reply is not the range that was asked for');
  return Math.min(range.end, size ? Number(size) : sentEnd);
}

/** Resolves to undefined if the bucket has no route, or if the read is refused. */
async function readByRoute(
  { routes, bucket }: S3Call,
  exchange: Exchange,
  key: string,
  range?: string,
): Promise<HttpResponse | undefined> {
  const route = routes?.get(bucket);
  if (!route) return undefined;
  const response = await exchange.read(route, key, range);
  if (response.statusCode < 300) return response;
  routes!.delete(bucket);
  if (response.statusCode >= 500) throw new Error(`the server answered ${response.statusCode}`);
  return undefined;
}

async function readBySdk(
  call: S3Call,
  exchange: Exchange,
  key: string,
  range?: string,
): Promise<HttpResponse> {
  const command = new (sdk().GetObjectCommand)({ Bucket: call.bucket, Key: key, Range: range });
  let sent: HttpRequest | undefined;
  let response: HttpResponse | undefined;
  command.middlewareStack.add(
    (next) => async (args) => {
      const result = await next(args);
      [sent, response] = [args.request as HttpRequest, result.response as HttpResponse];
      const { headers } = response;
      // The SDK would hold part of an object to the checksum of all of it. Ceph sends that with a range, and a
      // reply without a length may be cut short.
      if (range || !headers['content-length'])
        for (const name in headers) if (name.startsWith('x-amz-checksum-')) delete headers[name];
      return result;
    },
    { step: 'deserialize', priority: 'low' },
  );
  const { Body } = await exchange.send(command);
  const learn = async ({ routes, bucket, client }: S3Call): Promise<void> => {
    const route = routes && (await routeOf(await client(), sent!, key));
    if (route) routes.set(bucket, route);
  };
  learn(call).catch(() => {}); // The read must not wait for credentials that are being renewed, or fail with them.
  return { ...response!, body: Body };
}

// @aws-sdk/lib-storage is not used: it bounds memory for each upload and not across uploads, and it sends
// its own commands, which rules out our retries, the stall timeout and recognising a lost completion.

const PART_BYTES = 8 * 2 ** 20;
const MAX_PARTS = 10_000;
export const BUDGET_BYTES = 64 * 2 ** 20;
/** How long a failed `put` waits for its parts to be discarded. A lifecycle rule removes what stays. */
const DISCARD_TIMEOUT_MS = 2000;
/** Object metadata that tells our completed upload from an older object of the same name. */
const NONCE_FIELD = 'keygroups-upload';

interface Upload {
  readonly key: string;
  readonly size: number;
  /** Throws unless it has exactly `size` bytes. */
  readonly chunks: AsyncIterator<Uint8Array>;
  /** The body can be read only once, so each part stays in memory until it is stored. */
  readonly budget: ByteBudget;
}

export async function upload(call: S3Call, source: Upload): Promise<void> {
  if (source.size > PART_BYTES) return uploadInParts(call, source);
  const giveBack = await source.budget.take(source.size, call.signal);
  try {
    const input = { Bucket: call.bucket, Key: source.key, Body: await partReader(source)(source.size) };
    await withRetries(call, () => sendOnce(call, new (sdk().PutObjectCommand)({ ...input }), 'ETag'));
  } finally {
    giveBack();
  }
}

async function uploadInParts(call: S3Call, source: Upload): Promise<void> {
  const object = { Bucket: call.bucket, Key: source.key };
  const nonce = randomUUID();
  // The SDK adds a CRC-32 to each part under this setting, and S3 wants to be told so beforehand.
  const hasChecksums = (await (await call.client()).config.requestChecksumCalculation()) === 'WHEN_SUPPORTED';
  const ChecksumAlgorithm = hasChecksums ? 'CRC32' : undefined;
  const { UploadId } = await withRetries(call, () => {
    const input = { ...object, Metadata: { [NONCE_FIELD]: nonce }, ChecksumAlgorithm } as const;
    return sendOnce(call, new (sdk().CreateMultipartUploadCommand)(input), 'UploadId');
  });
  const target = { ...object, UploadId };
  const parts: CompletedPart[] = [];

  /** Reads parts in turn and sends them side by side. The first failure stops the rest. */
  async function sendParts(group: TaskGroup): Promise<void> {
    const partBytes = Math.max(PART_BYTES, Math.ceil(source.size / MAX_PARTS));
    const readPart = partReader(source);
    const partCall = { ...call, signal: group.signal };
    for (let start = 0, number = 1; start < source.size; start += partBytes, number++) {
      const bytes = Math.min(partBytes, source.size - start);
      const giveBack = await source.budget.take(bytes, group.signal);
      const read = untilAborted(readPart(bytes), group.signal);
      group.run(async () => sendPart(partCall, number, await read)).then(giveBack, giveBack);
      await read;
    }
  }

  async function sendPart(partCall: S3Call, PartNumber: number, Body: Buffer): Promise<void> {
    const { ETag, ChecksumCRC32 } = await withRetries(partCall, () =>
      sendOnce(partCall, new (sdk().UploadPartCommand)({ ...target, PartNumber, Body }), 'ETag'),
    );
    parts[PartNumber - 1] = { PartNumber, ETag, ...(hasChecksums && { ChecksumCRC32 }) };
  }

  async function complete(): Promise<void> {
    try {
      const input = { ...target, MultipartUpload: { Parts: parts } };
      await sendOnce(call, new (sdk().CompleteMultipartUploadCommand)(input), 'ETag');
    } catch (error) {
      // After a lost reply the upload may be gone because an earlier attempt completed it.
      if (!isNamed(error, 'NoSuchUpload')) throw error;
      const stored = await sendOnce(call, new (sdk().HeadObjectCommand)(object)).catch(
        (headError: unknown) => {
          throw statusOf(headError) === 404 ? error : headError;
        },
      );
      if (stored.Metadata?.[NONCE_FIELD] !== nonce) throw error;
    }
  }

  try {
    await inTaskGroup(call.signal, sendParts);
    await withRetries(call, complete);
  } catch (error) {
    await discard(call, target);
    throw error;
  }
}

async function discard(failed: S3Call, target: AbortMultipartUploadRequest): Promise<void> {
  const action = `discard the parts of ${target.Key}`;
  const call = { ...failed, action, signal: AbortSignal.timeout(DISCARD_TIMEOUT_MS) };
  try {
    await withRetries(call, () => sendOnce(call, new (sdk().AbortMultipartUploadCommand)({ ...target })));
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
