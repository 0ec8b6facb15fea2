// From the options of `s3Store` and the environment to an S3 client.
import { createRequire } from 'node:module';
import type { S3Client } from '@aws-sdk/client-s3';
import type * as S3 from '@aws-sdk/client-s3';
import * as v from 'valibot';
import {
  checkInteger,
  MAX_INT32,
  CheckedLater,
  checkFields,
  integer,
  Name,
  parseOptions,
  type Schemas,
} from '../../base/options.js';
import { describe, invalid } from '../../base/errors.js';
import type { Route } from './direct.js';

export interface S3StoreOptions {
  bucket: string;
  /** The folder in the bucket, such as `jobs/clicks`. Default: the top of the bucket. */
  prefix?: string | undefined;
  /** Such as `http://127.0.0.1:9000`. Default: `AWS_ENDPOINT_URL`, else AWS. */
  endpoint?: string | undefined;
  /** Default: `AWS_REGION` or the profile's, else `us-east-1`. */
  region?: string | undefined;
  /** Default: wherever the SDK finds them, which also refreshes those that expire. */
  credentials?: { accessKeyId: string; secretAccessKey: string; sessionToken?: string } | undefined;
  /** Instead of the three settings above. It is neither changed nor destroyed, and makes every restore eager. */
  client?: S3Client | undefined;
  /**
   * How often a request is sent before its call fails with `UNAVAILABLE`. It takes the place of the
   * client's own setting. Default: `AWS_MAX_ATTEMPTS`, else 8.
   */
  maxAttempts?: number | undefined;
  /** How long an attempt may go without progress before it counts as failed. Default 30,000. */
  stallTimeoutMs?: number | undefined;
}

/** The options, checked and with their defaults. */
export interface S3Settings extends S3StoreOptions {
  /** Has no empty segment, and no slash at either end. */
  prefix: string;
  maxAttempts: number;
  stallTimeoutMs: number;
}

/** What a client is made from, as plain data. The environment fills in the rest. */
type ClientSettings = Pick<S3StoreOptions, 'endpoint' | 'region' | 'credentials'>;

const S3_OPTIONS = {
  bucket: CheckedLater,
  prefix: CheckedLater,
  endpoint: v.optional(v.custom<string>(isEndpoint, 'a URL like http://127.0.0.1:9000')),
  region: v.optional(Name),
  credentials: CheckedLater,
  client: v.optional(v.custom<S3Client>(isClient, 'an S3Client from @aws-sdk/client-s3')),
  maxAttempts: v.optional(integer(1, MAX_INT32)),
  stallTimeoutMs: v.optional(integer(1, MAX_INT32), 30_000),
} satisfies Schemas<S3StoreOptions>;

/** What else the SDK's providers put in the credentials that they resolve to. */
const SDK_CREDENTIAL_FIELDS = ['expiration', 'credentialScope', 'accountId', '$source'];

export function checkS3Options(options: S3StoreOptions): S3Settings {
  const given = parseOptions('The options of s3Store', options, S3_OPTIONS);
  const { bucket, prefix = '', endpoint, region, credentials, client } = options;
  if (typeof bucket !== 'string' || !/^([a-z\d][\w.-]*|arn:\S+)$/i.test(bucket)) {
    throw invalid(
      `${describe(bucket)} is not a bucket name; give the name alone, and any folders as the prefix`,
    );
  }
  if (client && (endpoint ?? region ?? credentials) !== undefined)
    throw invalid('s3Store was given a client and settings for one; leave out either');
  return {
    ...given,
    bucket,
    prefix: normalisePrefix(prefix),
    credentials: credentials === undefined ? undefined : checkCredentials(credentials),
    maxAttempts:
      given.maxAttempts ??
      checkInteger('AWS_MAX_ATTEMPTS', Number(process.env.AWS_MAX_ATTEMPTS || 8), 1, MAX_INT32),
  };
}

/** The messages leave the values out, because they are secrets. */
function checkCredentials(credentials: S3StoreOptions['credentials']): S3StoreOptions['credentials'] {
  const { accessKeyId, secretAccessKey, sessionToken } = credentials ?? {};
  if (!isText(accessKeyId) || !isText(secretAccessKey) || !isText(sessionToken ?? 'none'))
    throw invalid(
      'credentials must be { accessKeyId, secretAccessKey }, as text; for a provider, pass a client',
    );
  const fields = { accessKeyId, secretAccessKey, sessionToken };
  checkFields('credentials', credentials, fields, SDK_CREDENTIAL_FIELDS);
  return { accessKeyId, secretAccessKey, ...(sessionToken && { sessionToken }) };
}

function isText(value: unknown): value is string {
  return typeof value === 'string' && value !== '';
}

function isClient(value: unknown): boolean {
  return typeof (value as S3Client | null)?.send === 'function';
}

function isEndpoint(value: unknown): boolean {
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

type Sdk = typeof S3;

const DEFAULT_REGION = 'us-east-1';
const VERSION_WARNING_SWITCH = 'AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED';
/** A process that rotates credentials in its environment must not collect a client for each. */
const MAX_CLIENTS = 16;

let loaded: Sdk | undefined;

/** What the stores with the same settings and environment share. */
export interface Access {
  /** It is made on first use. */
  readonly client: () => Promise<S3Client>;
  /** By bucket. None is kept for a user's client, whose middleware may do anything. */
  readonly routes?: Map<string, Route>;
}

const shared = new Map<string, Access>();

/** Loading takes 100 to 250 ms, so it waits for the first request. `import` would take half as long again. */
export function sdk(): Sdk {
  return (loaded ??= createRequire(import.meta.url)('@aws-sdk/client-s3') as Sdk);
}

/** The environment variables that decide how a client is configured, in order of name. */
export function awsEnvironment(): Record<string, string> {
  const names = Object.keys(process.env).filter((name) => name.startsWith('AWS_') || name === 'HOME');
  return Object.fromEntries(names.sort().map((name) => [name, process.env[name]!]));
}

/** For these settings in the present environment. Stores share it, and with it their connections. */
export function environmentAccess(settings: ClientSettings = {}): Access {
  const key = JSON.stringify([awsEnvironment(), settings.endpoint, settings.region, settings.credentials]);
  let client: Promise<S3Client> | undefined;
  const forget = (error: unknown): never => {
    client = undefined;
    throw error;
  };
  const access = shared.get(key) ?? {
    client: () => (client ??= configure(settings).catch(forget)),
    routes: new Map(),
  };
  shared.set(key, access);
  if (shared.size > MAX_CLIENTS) shared.delete(shared.keys().next().value!);
  return access;
}

async function configure(settings: ClientSettings): Promise<S3Client> {
  // Only a client can say what the SDK makes of the environment and the shared configuration files.
  const { config } = quietClient({});
  const [region, endpoint] = await Promise.all([
    settings.region ?? config.region().catch(() => DEFAULT_REGION),
    settings.endpoint ?? config.serviceConfiguredEndpoint?.(),
  ]);
  if (endpoint && !isEndpoint(endpoint)) {
    throw invalid(
      `The S3 endpoint ${describe(endpoint)} is not a URL; set AWS_ENDPOINT_URL to one like http://127.0.0.1:9000`,
    );
  }
  // No limit on sockets: callers limit their transfers, and waiting for a socket would count as a stall.
  const agent = { maxSockets: Infinity };
  return quietClient({
    region,
    // The SDK adds to the object that it is given.
    ...(settings.credentials && { credentials: { ...settings.credentials } }),
    ...(endpoint ? { endpoint, forcePathStyle: true } : { followRegionRedirects: true }),
    requestHandler: { httpAgent: agent, httpsAgent: agent },
  });
}

/** A client that prints nothing. The SDK reads the variable that silences it only in this constructor. */
function quietClient(config: S3.S3ClientConfig): S3Client {
  const ignore = (): void => {};
  const isSwitchSet = VERSION_WARNING_SWITCH in process.env;
  if (!isSwitchSet) process.env[VERSION_WARNING_SWITCH] = 'true';
  try {
    return new (sdk().S3Client)({
      ...config,
      logger: { debug: ignore, info: ignore, warn: ignore, error: ignore },
    });
  } finally {
    if (!isSwitchSet) delete process.env[VERSION_WARNING_SWITCH];
  }
}
