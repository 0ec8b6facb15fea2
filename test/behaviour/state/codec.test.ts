import type { Codec } from 'keygroups';
import { describe, expect, it } from 'vitest';
import { emptyBackend, noise } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

async function roundTrip(value: unknown): Promise<unknown> {
  const state = (await emptyBackend({ shards: 1 })).value('v');
  state.set('k', value);
  return state.get('k');
}

class Point {
  x = 1;
}

describe('the default codec', () => {
  it('keeps what docs/state.md says it keeps', async () => {
    const value = [
      [
        null,
        undefined,
        true,
        0.1,
        NaN,
        -Infinity,
        2 ** 53,
        1n,
        -(2n ** 63n),
        2n ** 64n - 1n,
        2n ** 100n,
        '😀',
      ],
      [new Date(1), /a/g, new Map([[1, { a: undefined }]]), new Set([1]), new ArrayBuffer(1)],
      [Buffer.from('a'), new Uint8Array([1]), new Float64Array([0.5]), new BigInt64Array([1n])],
    ];
    expect(await roundTrip(value)).toStrictEqual(value);
    expect(await roundTrip(undefined)).toBeUndefined();
  });

  it.each<[string, unknown, unknown]>([
    ['a class', new Point(), { x: 1 }],
    [
      'an error',
      Object.assign(new TypeError('e', { cause: 1 }), { code: 'X' }),
      new TypeError('e', { cause: 1 }),
    ],
    ['an array with a hole and a name', Object.assign(Array(1), { a: 1 }), [undefined]],
    ['a symbol-keyed property', { [Symbol('s')]: 1 }, {}],
    ['an object with toJSON', new URL('file:///a'), 'file:///a'],
  ])('changes %s', async (_, value, expected) => {
    expect(await roundTrip(value)).toStrictEqual(expected);
  });

  it('makes two objects of one that is referred to twice', async () => {
    const shared = {};
    const [first, second] = (await roundTrip([shared, shared])) as object[];
    expect(first).not.toBe(second);
  });

  it('refuses a cycle or a symbol, keeps the earlier value and works afterwards', async () => {
    const state = (await emptyBackend()).value('v');
    const cycle: { self?: unknown } = {};
    cycle.self = cycle;
    state.set('k', { a: 1 });
    for (const value of [cycle, { b: Symbol('s') }])
      expect(() => state.set('k', value)).toThrow(coded('CODEC', /"v"/));
    state.set('other', { b: 2, self: 3 });
    expect([state.get('k'), state.get('other')]).toEqual([{ a: 1 }, { b: 2, self: 3 }]);
  });

  it('shares no memory with what was set or what was got', async () => {
    const state = (await emptyBackend()).value<{
      buffer: Buffer;
      bytes: Uint8Array;
      floats: Float64Array;
      raw: ArrayBuffer;
    }>('v');
    const make = (fill: number) => ({
      buffer: Buffer.alloc(9, fill),
      bytes: new Uint8Array(9).fill(fill),
      floats: new Float64Array(9).fill(fill),
      raw: new Uint8Array(9).fill(fill).buffer,
    });
    const spoil = ({ raw, ...views }: ReturnType<typeof make>) =>
      [new Uint8Array(raw), ...Object.values(views)].map((view) => view.fill(9));
    const given = make(1);
    state.set('k', given);
    spoil(given);
    spoil(state.get('k')!);
    const got = state.get('k');
    state.set('k', make(2));
    expect(got).toEqual(make(1));
  });

  it('encodes a value whose getter uses other state', async () => {
    const backend = await emptyBackend();
    const [state, other] = [backend.value('v'), backend.value('other')];
    state.set('k', {
      first: 'one',
      get second() {
        other.set('o', { inner: 'two' });
        return other.get('o');
      },
    });
    expect(state.get('k')).toEqual({ first: 'one', second: { inner: 'two' } });
  });
});

describe("a caller's codec", () => {
  const raw: Codec<Uint8Array> = { encode: (bytes) => bytes, decode: (bytes) => bytes };

  it.each([0, 10, 2 ** 21])('may reuse and keep its buffers of %i bytes', async (length) => {
    const state = (await emptyBackend()).value('v', { codec: raw });
    const buffer = Buffer.from(noise(1, length));
    state.set('k', buffer);
    buffer.fill(0);
    state.get('k')!.fill(0);
    const kept = state.get('k')!;
    state.set('k', buffer);
    expect(noise(1, length).equals(kept)).toBe(true);
  });

  it('may use other state while it runs', async () => {
    const backend = await emptyBackend({ memoryBytes: 2 ** 16 });
    const other = backend.value('other');
    const busy = (bytes: Uint8Array): Uint8Array => {
      for (let key = 0; key < 100; key++) other.set(key, noise(key, 4000));
      return bytes;
    };
    const options = { codec: { encode: busy, decode: busy } };
    const [value, map, list] = [
      backend.value('v', options),
      backend.map('m', options),
      backend.list('l', options),
    ];
    const bytes = Buffer.from('mine');
    value.set('k', bytes);
    map.set('k', 'f', bytes);
    list.push('k', bytes);
    expect([value.get('k'), map.get('k', 'f'), ...list.values('k')]).toEqual([bytes, bytes, bytes]);
    expect([...value.entries(), ...map.entries('k')]).toEqual([
      ['k', bytes],
      ['f', bytes],
    ]);
  });

  it('fails as CODEC, with its error as the cause', async () => {
    const backend = await emptyBackend();
    const cause = new Error('mine');
    const reads = ['keygroups/msgpack'];
    const fail = (): never => {
      throw cause;
    };
    backend.value('v').set('k', 1);
    const state = backend.value('v', { codec: { encode: fail, decode: fail, reads } });
    for (const use of [() => state.set('k', 2), () => state.get('k')]) {
      expect(use).toThrow(expect.objectContaining({ code: 'CODEC', cause }));
    }
    const text = { ...raw, reads, encode: () => 'text' as never };
    expect(() => backend.value('v', { codec: text }).set('k', Buffer.of())).toThrow(
      coded('CODEC', /not a Uint8Array/),
    );
    expect(backend.value('v').get('k')).toBe(1);
  });
});
