// The default codec, which is MessagePack by msgpackr, with two additions:
//
// - Counters and small byte arrays are encoded here, to the same bytes. For values so small, calling msgpackr
//   costs as much as all the rest of a write.
// - A value that msgpackr would not give back unchanged is flattened first, and marked with `FLAT`.
import { Packr, Unpackr } from 'msgpackr';
import { flatten, unflatten } from './flat-value.js';
import { isOrdinary } from './value-form.js';

// No shared `structures`: each value must decode alone, in whichever backend it ends up.
const packr = new Packr({ useRecords: checkRecord, moreTypes: true });
const unpackr = new Unpackr({ useRecords: true, moreTypes: true, copyBuffers: true });

/** The one byte that MessagePack never uses. */
const FLAT = 0xc1;
const BIN_8 = 0xc4;
const EXT_8 = 0xc7;
/** Integers below this are one byte. MessagePack allows 0x80, but msgpackr uses the rest for its records. */
const FIXINT_LIMIT = 0x40;
/** The type bytes for unsigned integers of 1, 2 and 4 bytes are consecutive. */
const UINT_8 = 0xcc;
const UINT_32 = 0xce;
const TYPED_ARRAY = 0x74;
const UINT8_ARRAY = 1;
const MAX_SHORT_CUT_BYTES = 254;

const output = new Uint8Array(MAX_SHORT_CUT_BYTES + 4);
const outputOfLength = Array.from({ length: output.length + 1 }, (_, length) => output.subarray(0, length));
const bufferPrototype: unknown = Buffer.prototype;

/** The result may be overwritten by the next call. */
export function pack(value: unknown): Uint8Array {
  if (typeof value === 'number' && Object.is(value >>> 0, value)) return packUint32(value);
  if (!ArrayBuffer.isView(value)) return isOrdinary(value) ? packr.pack(value) : packFlat(value);
  const prototype: unknown = Object.getPrototypeOf(value);
  const bytes = value as Uint8Array;
  const { length } = bytes;
  if (length <= MAX_SHORT_CUT_BYTES && prototype === bufferPrototype) {
    output[0] = BIN_8;
    output[1] = length;
    output.set(bytes, 2);
    return outputOfLength[length + 2]!;
  }
  if (length <= MAX_SHORT_CUT_BYTES && prototype === Uint8Array.prototype) {
    output[0] = EXT_8;
    output[1] = length + 1;
    output[2] = TYPED_ARRAY;
    output[3] = UINT8_ARRAY;
    output.set(bytes, 4);
    return outputOfLength[length + 4]!;
  }
  return packr.pack(value);
}

function packFlat(value: unknown): Uint8Array {
  return Buffer.concat([Uint8Array.of(FLAT), packr.pack(flatten(value))]);
}

/**
 * A field named `__keys__` would spoil msgpackr's table of field names for later values. `isOrdinary` sends
 * such values the other way, but a getter can return one thing to it and another to msgpackr.
 */
function checkRecord(object: object): boolean {
  if ('__keys__' in object) throw new TypeError('it changed while it was being encoded');
  return true;
}

function packUint32(value: number): Uint8Array {
  const width = value < FIXINT_LIMIT ? 0 : value < 2 ** 8 ? 1 : value < 2 ** 16 ? 2 : 4;
  output[0] = width === 0 ? value : UINT_8 + (width >> 1);
  for (let at = 1; at <= width; at++) output[at] = value >>> (8 * (width - at));
  return outputOfLength[1 + width]!;
}

/** The result shares no bytes with `source`. */
export function unpack(source: Buffer, start: number, end: number): unknown {
  const type = source[start]!;
  if (type < FIXINT_LIMIT && start + 1 === end) return type;
  if (type >= UINT_8 && type <= UINT_32 && start + 1 + (1 << (type - UINT_8)) === end)
    return source.readUIntBE(start + 1, end - start - 1);
  if (type === FLAT && start + 1 < end)
    return unflatten(unpackr.unpack(source, { start: start + 1, end }) as unknown[]);
  if (type !== BIN_8 || start + 2 + source[start + 1]! !== end) return unpackr.unpack(source, { start, end });
  const value = Buffer.allocUnsafe(end - start - 2);
  for (let at = 0; at < value.length; at++) value[at] = source[start + 2 + at]!;
  return value;
}
