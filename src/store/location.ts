import { homedir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { describe, invalid, KeyGroupsError, messageOf } from '../base/errors.js';
import { directoryStore } from './directory/directory-store.js';
import { guarded } from './guard.js';
import type { ObjectStore, StoreLocation } from './object-store.js';
import { s3Store } from './s3/s3-store.js';

const METHODS = ['create', 'put', 'get', 'list', 'delete'] as const;
const REMEDY = 'use a path, file:///path or s3://bucket/prefix';

/** The store at a location. It does no I/O, and whatever it returns fails only with typed errors. */
export function resolveStore(location: StoreLocation): ObjectStore {
  if (typeof location === 'string') return storeAt(location);
  if (location instanceof URL) throw invalid('The store is a URL object; pass its href, which is a string');
  if (typeof location !== 'object' || location === null) {
    throw invalid(`The store is ${describe(location)}; ${REMEDY}, or pass an ObjectStore`);
  }
  const missing = METHODS.filter((method) => typeof location[method] !== 'function');
  if (missing.length > 0) {
    throw invalid(
      `The store is an object that lacks ${missing.join(', ')}; ${REMEDY}, or pass an ObjectStore`,
    );
  }
  return guarded(location);
}

function storeAt(location: string): ObjectStore {
  if (location.trim() === '') throw invalid(`The store location is empty; ${REMEDY}`);
  if (/^file:\//i.test(location)) return directoryStore(pathOfFileUrl(location));
  const [, bucket, prefix] = /^s3[an]?:\/\/([^/]*)(.*)$/is.exec(location) ?? [];
  if (bucket === '')
    throw invalid(`The store location ${describe(location)} names no bucket; use s3://bucket/prefix`);
  // The message leaves the location out, because it holds a secret.
  if (bucket && /^[^/]*:.*@/s.test(bucket + prefix)) {
    throw invalid(
      'The store location holds credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead',
    );
  }
  if (bucket) return s3Store({ bucket, prefix });
  // Taking a mistyped URL for a relative path would quietly keep the checkpoints on this machine.
  if (/^\s*(s3[an]?(:|\/\/)|file:)/i.test(location)) {
    throw invalid(`The store location ${describe(location)} is a malformed URL; ${REMEDY}`);
  }
  const scheme = /^\s*([a-z][a-z\d+.-]+):\//i.exec(location)?.[1];
  if (scheme) {
    throw invalid(
      `The store location has the unknown scheme ${describe(scheme)}; ${REMEDY}, or pass an ObjectStore`,
    );
  }
  return directoryStore(/^~(\/|$)/.test(location) ? join(homedir(), location.slice(1)) : location);
}

function pathOfFileUrl(url: string): string {
  try {
    // A store has no query or fragment, so `?`, `#` and a `%` that starts no escape are part of the path.
    return fileURLToPath(url.replace(/[?# ]|%(?![\da-f]{2})/gi, encodeURIComponent));
  } catch (cause) {
    const message = `The store location ${describe(url)} names no local path: ${messageOf(cause)}; use file:///absolute/path, with three slashes, or a plain path`;
    throw new KeyGroupsError('INVALID', message, { cause });
  }
}
