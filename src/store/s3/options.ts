import type { S3Client } from '@aws-sdk/client-s3';
import * as v from 'valibot';
import { CheckedLater, checkFields, integer, Name, parseOptions, type Schemas } from '../../base/options.js';
import { checkInteger, MAX_INT32 } from '../../base/arguments.js';
import { describe, invalid } from '../../base/errors.js';

/** What a client is made from, as plain data. The environment fills in the rest. */
export interface S3ClientSettings {
  /** Such as `http://127.0.0.1:9000`. Default: `AWS_ENDPOINT_URL`, else AWS. */
  endpoint?: string | undefined;
  /** Default: `AWS_REGION` or the profile's, else `us-east-1`. */
  region?: string | undefined;
  /** Default: wherever the SDK finds them, which also refreshes those that expire. */
  credentials?: { accessKeyId: string; secretAccessKey: string; sessionToken?: string } | undefined;
}

export interface S3StoreOptions extends S3ClientSettings {
  bucket: string;
  /** The folder in the bucket, such as `jobs/clicks`. Default: the top of the bucket. */
  prefix?: string | undefined;
  /** Instead of the settings above. It is neither changed nor destroyed, and it makes every restore eager. */
  client?: S3Client | undefined;
  /**
   * How often a request is sent before its call fails with `UNAVAILABLE`. It takes the place of the
   * client's own setting. Default: `AWS_MAX_ATTEMPTS`, else 8.
   */
  maxAttempts?: number | undefined;
  /** How long an attempt may go without progress before it counts as failed. Default 30,000. */
  stallTimeoutMs?: number | undefined;
}

interface S3Settings {
  bucket: string;
  /** Has no empty segment, and no slash at either end. */
  prefix: string;
  client: S3Client | undefined;
  settings: S3ClientSettings;
  maxAttempts: number;
  stallTimeoutMs: number;
}

const S3_OPTIONS = {
  bucket: CheckedLater,
  prefix: CheckedLater,
  endpoint: v.optional(v.custom<string>(isEndpoint, 'a URL like http://127.0.0.1:9000')),
  region: v.optional(Name),
  credentials: CheckedLater,
  client: v.optional(
    v.custom<S3Client>(
      (client) => typeof (client as S3Client | null)?.send === 'function',
      'an S3Client from @aws-sdk/client-s3',
    ),
  ),
  maxAttempts: v.optional(integer(1, MAX_INT32)),
  stallTimeoutMs: v.optional(integer(1, MAX_INT32), 30_000),
} satisfies Schemas<S3StoreOptions>;

/** What else the SDK's providers put in the credentials that they resolve to. */
const SDK_CREDENTIAL_FIELDS = ['expiration', 'credentialScope', 'accountId', '$source'];

export function checkS3Options(options: S3StoreOptions): S3Settings {
  const given = parseOptions('The options of s3Store', options, S3_OPTIONS);
  const { client, stallTimeoutMs } = given;
  const { bucket, prefix = '' } = options;
  if (typeof bucket !== 'string' || !/^([a-z\d][\w.-]*|arn:\S+)$/i.test(bucket)) {
    throw invalid(
      `${describe(bucket)} is not a bucket name; give the name alone, and any folders as the prefix`,
    );
  }
  return {
    bucket,
    prefix: normalisePrefix(prefix),
    client,
    settings: checkClientSettings(options),
    maxAttempts:
      given.maxAttempts ??
      checkInteger('AWS_MAX_ATTEMPTS', Number(process.env.AWS_MAX_ATTEMPTS || 8), 1, MAX_INT32),
    stallTimeoutMs,
  };
}

function checkClientSettings({ endpoint, region, credentials, client }: S3StoreOptions): S3ClientSettings {
  if (client && (endpoint ?? region ?? credentials) !== undefined)
    throw invalid('s3Store was given a client and settings for one; leave out either');
  if (credentials === undefined) return { endpoint, region };
  // The message leaves the values out, because they are secrets.
  const { accessKeyId, secretAccessKey, sessionToken } = credentials ?? {};
  if (
    ![accessKeyId, secretAccessKey, sessionToken ?? 'none'].every(
      (text) => typeof text === 'string' && text !== '',
    )
  )
    throw invalid(
      'credentials must be { accessKeyId, secretAccessKey }, as text; for a provider, pass a client',
    );
  checkFields(
    'credentials',
    credentials,
    { accessKeyId, secretAccessKey, sessionToken },
    SDK_CREDENTIAL_FIELDS,
  );
  return {
    endpoint,
    region,
    credentials: { accessKeyId, secretAccessKey, ...(sessionToken && { sessionToken }) },
  };
}

export function isEndpoint(value: unknown): boolean {
  return typeof value === 'string' && /^https?:\/\//i.test(value) && URL.canParse(value);
}

/** MinIO refuses keys with `//`, `.` or `..`, and no listing can carry a control character. */
function normalisePrefix(prefix: string): string {
  if (typeof prefix !== 'string' || /[\p{Cc}\p{Cs}]|(^|\/)\.\.(\/|$)/u.test(prefix)) {
    throw invalid(
      `${describe(prefix)} is not a prefix; use text like "jobs/clicks", without ".." or control characters`,
    );
  }
  return prefix
    .split('/')
    .filter((segment) => segment !== '' && segment !== '.')
    .join('/');
}
