import { KeyGroupsError, messageOf, type ErrorCode } from '../../base/errors.js';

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

export function statusOf(error: unknown): number | undefined {
  return (error as SdkError | undefined)?.$metadata?.httpStatusCode;
}

export function isNamed(error: unknown, name: string): boolean {
  return (error as SdkError | undefined)?.name === name;
}

/**
 * Whether a refusal is worth retrying before the settings are blamed. A session token can expire just before
 * the SDK renews it, and S3 answers 307 while a new bucket's DNS name spreads.
 */
export function mayPass(error: unknown): boolean {
  return statusOf(error) === 307 || EXPIRED_NAMES.test((error as SdkError | undefined)?.name ?? '');
}

/** The typed error for a request that the server refused, or undefined for an outage. */
export function permanentFailure(error: unknown, doing: string): KeyGroupsError | undefined {
  if (error instanceof KeyGroupsError) return error;
  const verdict = verdictOn((error ?? {}) as SdkError);
  return verdict && failure(verdict[0], doing, error, verdict[1]);
}

export function failure(code: ErrorCode, doing: string, cause: unknown, remedy: string): KeyGroupsError {
  // Node reports a refusal on each of a host's addresses as one error that has a code but no message.
  const detail = messageOf(cause).split('\n')[0] || (cause as SdkError).code;
  return new KeyGroupsError(code, `Could not ${doing} (${detail}): ${remedy}`, { cause });
}

function verdictOn(error: SdkError): [ErrorCode, string] | undefined {
  const { name = '', code = '' } = error;
  const status = statusOf(error) ?? 0;
  if (TRANSIENT_NAMES.test(name) || error.$metadata?.clockSkewCorrected) return undefined;
  if (name === 'NoSuchBucket') return ['NOT_FOUND', 'the bucket is missing; check its name, or create it'];
  if (name === 'NoSuchUpload') return ['UNAVAILABLE', 'the upload was aborted on the server; retry later'];
  if (name === 'CredentialsProviderError') {
    return [
      'INVALID',
      'there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile',
    ];
  }
  if (EXPIRED_NAMES.test(name)) return ['INVALID', 'the credentials have expired; renew the session token'];
  if (CREDENTIAL_NAMES.test(name)) {
    return [
      'INVALID',
      'the credentials were refused; check the access key, its secret and any session token',
    ];
  }
  if (name === 'AccessDenied' || status === 401 || status === 403) {
    return [
      'INVALID',
      'access is denied; check the credentials and their permissions, s3:ListBucket included',
    ];
  }
  if (REGION_NAMES.test(name) || status === 307)
    return ['INVALID', "set AWS_REGION, or the client's region, to the bucket's"];
  if (name === 'EndpointError' || ENDPOINT_CODES.test(code) || messageOf(error) === 'Region is missing') {
    return ['INVALID', 'check the endpoint, its certificate and the region'];
  }
  if (status === 501) return ['UNSUPPORTED', 'use a server that implements this, and conditional writes'];
  if (status >= 300 && status < 500 && !TRANSIENT_STATUSES.includes(status)) {
    return ['INVALID', `the server answered ${status}; check the endpoint, the bucket and the prefix`];
  }
  return undefined;
}
