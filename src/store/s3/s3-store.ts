import { createHash, getFips } from 'node:crypto';
import type { DeleteObjectsCommand, ListObjectsV2Output as Page } from '@aws-sdk/client-s3';
import { describe, invalid, typed, withTypedErrors } from '../../base/errors.js';
import { ByteBudget } from '../../base/waiting.js';
import { BUDGET_BYTES, download, upload } from './transfer.js';
import {
  checkFolderName,
  checkObjectName,
  isSegment,
  type ObjectStore,
  type StoreCallOptions,
  markReopenable,
  markBuiltIn,
} from '../object-store.js';
import { withBody } from '../bodies.js';
import {
  type Access,
  awsEnvironment,
  checkS3Options,
  environmentAccess,
  type S3StoreOptions,
  sdk,
} from './client.js';
import { statusOf, sendOnce, type S3Call, withRetries } from './request.js';

const MAX_DELETE_KEYS = 1000;

/** A store under a prefix of an S3 or MinIO bucket. Nothing is loaded or sent until its first call. */
export function s3Store(options: S3StoreOptions): ObjectStore {
  const { client: givenClient, ...settings } = checkS3Options(options);
  const { bucket, prefix, maxAttempts, stallTimeoutMs } = settings;
  const location = prefix ? `s3://${bucket}/${prefix}` : `s3://${bucket}`;
  const keyPrefix = prefix && `${prefix}/`;
  const budget = new ByteBudget(() => BUDGET_BYTES);
  let access: Access | undefined = givenClient && { client: async () => givenClient };
  /** What the client was made from. */
  let env: Record<string, string> | undefined;

  function keyOf(name: string): string {
    checkObjectName(name);
    return keyPrefix + name;
  }

  function run<T>(
    action: string,
    options: StoreCallOptions | undefined,
    work: (call: S3Call) => Promise<T>,
  ): Promise<T> {
    const signal = options?.signal;
    return withTypedErrors(`${action} in ${location}`, signal, () => {
      env ??= awsEnvironment();
      access ??= environmentAccess(settings);
      return work({ ...access, bucket, location, maxAttempts, stallTimeoutMs, action, signal });
    });
  }

  async function* pagesUnder(key: string, action: string, options?: StoreCallOptions): AsyncGenerator<Page> {
    let token: string | undefined;
    do {
      const page = await run(action, options, (call) => listPage(call, key, token));
      yield page;
      token = page.IsTruncated ? page.NextContinuationToken : undefined;
    } while (token);
  }

  const store = markBuiltIn({
    location,

    create: (name, bytes, options) =>
      run(`create ${name}`, options, (call) => create(call, keyOf(name), bytes)),

    put: (name, body, options) =>
      withBody(name, body, options, (chunks) =>
        run(`write ${name}`, options, (call) =>
          upload(call, { key: keyOf(name), size: options.size, chunks, budget }),
        ),
      ).catch((error: unknown) => {
        throw typed(error, `write ${name} in ${location}`, options?.signal);
      }),

    get: (name, options) =>
      run(`read ${name}`, options, (call) => download(call, keyOf(name), { isChecked: options?.isChecked })),

    getRange: (name, range, options) =>
      run(`read ${name}`, options, (call) => download(call, keyOf(name), { range, isChecked: true })),

    async *list(folder, options) {
      checkFolderName(folder);
      const folderKey = `${keyPrefix}${folder}/`;
      for await (const { Contents = [] } of pagesUnder(folderKey, `list ${folder}`, options)) {
        for (const { Key = '', Size = 0 } of Contents) {
          const entry = Key.slice(folderKey.length);
          if (isSegment(entry)) yield { name: `${folder}/${entry}`, size: Size };
        }
      }
    },

    async children(options) {
      const names: string[] = [];
      for await (const { CommonPrefixes = [] } of pagesUnder(keyPrefix, 'list folders', options))
        for (const { Prefix = '' } of CommonPrefixes) names.push(Prefix.slice(keyPrefix.length, -1));
      return names;
    },

    delete: (names, options) =>
      run('delete objects', options, async (call) => {
        const keys = names.map(keyOf);
        while (keys.length > 0) await deleteKeys(call, keys.splice(0, MAX_DELETE_KEYS));
      }),
  });
  // A caller's client is an object of this thread, with credentials and middleware that cannot be copied.
  if (givenClient) return store;
  return markReopenable(store, () => ({
    s3: settings,
    env: env ?? awsEnvironment(),
    route: (access ?? environmentAccess(settings)).routes!.get(bucket),
  }));
}

function create(call: S3Call, key: string, bytes: Uint8Array): Promise<boolean> {
  if (!(bytes instanceof Uint8Array)) throw invalid(`The body of ${key} is ${describe(bytes)}; pass bytes`);
  return withRetries(call, async (attempt) => {
    try {
      const input = { Bucket: call.bucket, Key: key, Body: bytes, IfNoneMatch: '*' };
      await sendOnce(call, new (sdk().PutObjectCommand)(input), 'ETag');
      return true;
    } catch (error) {
      if (statusOf(error) !== 412) throw error;
      // The object that holds the name may be our own, from an attempt whose reply was lost.
      return attempt > 1 && (await holds(call, key, bytes));
    }
  });
}

async function holds(call: S3Call, key: string, bytes: Uint8Array): Promise<boolean> {
  const chunks = await download(call, key);
  if (!chunks) throw new Error('the object that held the name vanished');
  let position = 0;
  for await (const chunk of chunks) {
    if (Buffer.compare(chunk, bytes.subarray(position, position + chunk.length)) !== 0) return false;
    position += chunk.length;
  }
  return position === bytes.length;
}

function listPage(call: S3Call, folderKey: string, token: string | undefined): Promise<Page> {
  return withRetries(call, async () => {
    // The delimiter leaves out the objects of a store that is nested in this folder.
    const input = { Bucket: call.bucket, Prefix: folderKey, Delimiter: '/', ContinuationToken: token };
    const page = await sendOnce(call, new (sdk().ListObjectsV2Command)(input));
    // The SDK takes any 200, even a gateway's HTML page, for an empty listing. A real one has these fields.
    if (page.IsTruncated !== false && !page.NextContinuationToken)
      throw new Error('the reply is not a whole listing');
    return page;
  });
}

function deleteKeys(call: S3Call, keys: string[]): Promise<void> {
  let objects: { Key: string | undefined }[] = keys.map((Key) => ({ Key }));
  return withRetries(call, async () => {
    const input = { Bucket: call.bucket, Delete: { Objects: objects, Quiet: true } };
    const { Errors = [] } = await sendOnce(call, withContentMd5(new (sdk().DeleteObjectsCommand)(input)));
    const failures = Errors.filter(({ Code }) => Code !== 'NoSuchKey');
    const [first] = failures;
    if (!first) return;
    objects = failures.map(({ Key }) => ({ Key }));
    throw Object.assign(new Error(`${first.Key}: ${first.Message ?? first.Code}`), { name: first.Code });
  });
}

/** MinIO before 2025 refuses DeleteObjects without this header, and the SDK no longer sends it. */
function withContentMd5(command: DeleteObjectsCommand): DeleteObjectsCommand {
  command.middlewareStack.add(
    (next) => (args) => {
      const { headers, body } = args.request as { headers: Record<string, string>; body: string };
      // A Node in FIPS mode has no MD5. The servers that it talks to accept the SDK's own checksum.
      if (!getFips()) headers['content-md5'] = createHash('md5').update(body).digest('base64');
      return next(args);
    },
    { step: 'build' },
  );
  return command;
}
