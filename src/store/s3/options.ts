import type { S3Client } from '@aws-sdk/client-s3';
import { checkInteger, MAX_INT32 } from '../../base/arguments.js';
import { describe, invalid } from '../../base/errors.js';

export interface S3StoreOptions {
  bucket: string;
  /** The folder in the bucket, such as `jobs/clicks`. Default: the top of the bucket. */
  prefix?: string | undefined;
  /** Default: a client configured from the environment. Yours is neither changed nor destroyed. */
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
  maxAttempts: number;
  stallTimeoutMs: number;
}

export function checkS3Options(options: S3StoreOptions): S3Settings {
  if (typeof options !== 'object' || options === null) {
    throw invalid(`s3Store was given ${describe(options)}; pass { bucket, prefix }`);
  }
  const { bucket, prefix = '', client, maxAttempts, stallTimeoutMs = 30_000 } = options;
  if (typeof bucket !== 'string' || !/^([a-z\d][\w.-]*|arn:\S+)$/i.test(bucket)) {
    throw invalid(
      `${describe(bucket)} is not a bucket name; give the name alone, and any folders as the prefix`,
    );
  }
  if (client !== undefined && typeof client?.send !== 'function') {
    throw invalid(`client is ${describe(client)}; pass an S3Client from @aws-sdk/client-s3, or leave it out`);
  }
  return {
    bucket,
    prefix: normalisePrefix(prefix),
    client,
    maxAttempts:
      maxAttempts === undefined
        ? checkInteger('AWS_MAX_ATTEMPTS', Number(process.env.AWS_MAX_ATTEMPTS || 8), 1, MAX_INT32)
        : checkInteger('maxAttempts', maxAttempts, 1, MAX_INT32),
    stallTimeoutMs: checkInteger('stallTimeoutMs', stallTimeoutMs, 1, MAX_INT32),
  };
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
