import { Readable } from 'node:stream';
import type { GetObjectCommandInput, GetObjectCommandOutput } from '@aws-sdk/client-s3';
import { invalid, messageOf, typed } from '../../base/errors.js';
import { chunksOf } from '../chunks.js';
import type { ByteRange } from '../object-store.js';
import { failure, isNamed, statusOf } from './errors.js';
import { Exchange, type S3Call } from './request.js';
import { backOff, withRetries } from './retry.js';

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
