import { Packr } from 'msgpackr';
import { expect, it } from 'vitest';
import { pack, unpack } from '../../../src/state/msgpack.js';
import { noise } from '../../support/cluster.js';

const packr = new Packr({ useRecords: true, moreTypes: true });

it("packs byte arrays to msgpackr's own bytes, and unpacks them to copies", () => {
  for (const length of [0, 1, 100, 253, 254, 255, 256]) {
    for (const value of [
      noise(length, length),
      new Uint8Array(noise(length, length)),
      new Int8Array(length),
    ]) {
      const stored = Buffer.concat([Buffer.of(9), pack(value), Buffer.of(9)]);
      expect(stored.subarray(1, -1)).toEqual(Buffer.from(packr.pack(value)));
      const back = unpack(stored, 1, stored.length - 1);
      stored.fill(0);
      expect(back).toStrictEqual(value);
    }
  }
});

it("packs numbers to msgpackr's own bytes, on both sides of each width", () => {
  const edges = [0, 5, 6, 7, 8, 16, 24, 31, 32, 53].flatMap((bits) => [2 ** bits - 1, 2 ** bits]);
  for (const value of [...edges, 0x01020304, -1, -200, 1.5, NaN, Infinity]) {
    const stored = Buffer.concat([Buffer.of(9), pack(value), Buffer.of(9)]);
    expect(stored.subarray(1, -1)).toEqual(Buffer.from(packr.pack(value)));
    expect(unpack(stored, 1, stored.length - 1)).toBe(value);
  }
});
