import { checkInteger, checkObject } from '../base/arguments.js';
import type { ByteRange } from './object-store.js';

/** S3 answers a malformed range with the whole object, so none may reach it. */
export function checkByteRange(range: ByteRange): ByteRange {
  const { start, end } = checkObject('range', range);
  checkInteger('range.start', start, 0, Number.MAX_SAFE_INTEGER);
  checkInteger('range.end', end, start + 1, Number.MAX_SAFE_INTEGER);
  return { start, end };
}
