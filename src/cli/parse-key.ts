import { describe, invalid } from '../base/errors.js';
import { checkKey, type Key } from '../format/key-groups.js';

export const KEY_TYPES = ['string', 'number', 'bigint', 'bytes', 'json'] as const;
export type KeyType = (typeof KEY_TYPES)[number];

const INTEGER = /^-?\d+$/;
const BASE64 = /^([A-Za-z\d+/]{4})*([A-Za-z\d+/]{2}(==)?|[A-Za-z\d+/]{3}=?)?$/;

export function parseKey(text: string, type: KeyType): Key {
  const key = type === 'json' ? fromJson(text) : fromText(text, type);
  checkKey(key);
  return key;
}

function fromText(text: string, type: Exclude<KeyType, 'json'>): Key {
  if (type === 'string') return text;
  if (type === 'bytes') {
    if (BASE64.test(text)) return new Uint8Array(Buffer.from(text, 'base64'));
    throw invalid(`The key ${describe(text)} is not base64; give bytes as \`keygroups export\` prints them`);
  }
  if (INTEGER.test(text)) return type === 'number' ? Number(text) : BigInt(text);
  throw invalid(`The key ${describe(text)} is not an integer; give its digits, or another --key-type`);
}

/** A key as `export` prints it. */
function fromJson(text: string): Key {
  let parsed: unknown;
  try {
    parsed = JSON.parse(text);
  } catch {
    parsed = undefined;
  }
  if (typeof parsed === 'string' || typeof parsed === 'number') return parsed;
  const { $bigint, $bytes } = (parsed ?? {}) as Record<string, unknown>;
  if (typeof $bigint === 'string') return fromText($bigint, 'bigint');
  if (typeof $bytes === 'string') return fromText($bytes, 'bytes');
  throw invalid(`${describe(text)} is not a key in JSON; give it as \`keygroups export\` prints it`);
}
