import { join } from 'node:path';
import fc from 'fast-check';
import { openBackend, openJob } from 'keygroups';
import { Packr } from 'msgpackr';
import { describe, expect, it, onTestFinished } from 'vitest';
import { pack, unpack } from '../../../src/state/msgpack.js';
import { emptyBackend } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';
import { tempDir } from '../../support/temp-dir.js';

const SEED = Number(process.env['SEED'] ?? 1);
const SPECIAL = [
  ...Object.getOwnPropertyNames(Object.prototype),
  ...'__keys__ __proto_ toJSON then length read highByte prototype buffer size user a'.split(' '),
  ...'|0|1|-1|01|4294967295|"|\\|\0|\u2028|\ud800|\udc00a|\ufeff|😀'.split('|'),
];

const text = fc.oneof(
  fc.constantFrom(...SPECIAL),
  fc.string({ unit: 'binary' }),
  fc.tuple(fc.constantFrom(...SPECIAL), fc.nat(300)).map(([start, more]) => start + 'é'.repeat(more)),
);
const { json } = fc.letrec<{ json: unknown }>((tie) => ({
  json: fc.oneof(
    { maxDepth: 4 },
    fc.oneof(text, fc.integer(), fc.double({ noNaN: true }), fc.constantFrom(null, true, false, 0, -0, 64)),
    fc.array(tie('json'), { maxLength: 4 }),
    fc.array(fc.tuple(text, tie('json')), { maxLength: 4 }).map((fields) => Object.fromEntries(fields)),
  ),
}));

/** Spells out field order, -0 and prototypes. Test matchers are themselves misled by `constructor`. */
function spell(value: unknown): unknown {
  if (typeof value !== 'object' || value === null) return value;
  const plain = Object.getPrototypeOf(value) === (Array.isArray(value) ? Array : Object).prototype;
  return [plain, Array.isArray(value), ...Object.entries(value).map(([name, part]) => [name, spell(part)])];
}

function roundTrip(value: unknown): unknown {
  const bytes = Buffer.from(pack(value));
  return unpack(bytes, 0, bytes.length);
}

const shapes = (count: number, prefix: string): object[] =>
  Array.from({ length: 3 * count }, (_, at) => ({ [`${prefix}${at % count}`]: { at } }));

describe('the default codec', () => {
  it('keeps every JSON value, whatever was written or refused before it', async () => {
    const state = (await emptyBackend({ shards: 1 })).value('v');
    const writes = fc.array(fc.tuple(json, fc.boolean()), { maxLength: 8 });
    fc.assert(
      fc.property(writes, (steps) => {
        steps.forEach(([value, failFirst], key) => {
          if (failFirst) expect(() => state.set(key, [value, Symbol('s')])).toThrow(coded('CODEC'));
          state.set(key, value);
        });
        steps.forEach(([value], key) => expect(spell(state.get(key))).toEqual(spell(value)));
      }),
      { seed: SEED, numRuns: 500 },
    );
  });

  it.each(SPECIAL)('keeps a field named %j, and the values after it', (name) => {
    const odd = Object.fromEntries([
      ['user', 'a'],
      [name, { x: 1 }],
    ]);
    for (const value of [{ user: 'b' }, odd, { user: 'b' }, Array(6).fill(odd), { [name]: 1 }, {}])
      expect(spell(roundTrip(value))).toEqual(spell(value));
  });

  it('keeps such a field inside a Map, a Set, an Error, a class and the result of toJSON', () => {
    const odd = { user: -0, __keys__: 1 };
    class Holder {
      held = odd;
    }
    class Converted {
      toJSON = (): unknown => odd;
    }
    const kept = [
      new Map([[odd, [odd]]]),
      new Set([odd, new Date(5), 2n ** 70n, Buffer.of(1), /a/g, undefined]),
      new RangeError('e', { cause: odd }),
      new AggregateError([odd], 'all', { cause: 1 }),
    ];
    for (const value of kept) expect(roundTrip(value)).toStrictEqual(value);
    expect(roundTrip([new Holder(), new Converted()])).toStrictEqual([{ held: odd }, odd]);
    expect(roundTrip({ user: 'b' })).toEqual({ user: 'b' });
  });

  it.each([199, 200, 201, 3000, 100_000])('keeps a value nested %i deep', (depth) => {
    let value = roundTrip(JSON.parse(`${'{"a":['.repeat(depth)}7${']}'.repeat(depth)}`));
    for (let level = 0; level < depth; level++) value = (value as { a: unknown[] }).a[0];
    expect(value).toBe(7);
  });

  it('keeps wide objects and very many shapes', () => {
    const wide = Object.fromEntries(Array.from({ length: 70_000 }, (_, at) => [`f${at}`, at]));
    for (const value of [Array(5).fill(wide), shapes(63, 'a'), shapes(64, 'a'), shapes(5000, 'b')])
      expect(JSON.stringify(roundTrip(value)) === JSON.stringify(value)).toBe(true);
  });

  it.each([1, 63, 64, 200])(
    'is unharmed by getters that encode, fail or change, among %i shapes',
    (count) => {
      const around = shapes(count, 's');
      const inner = shapes(count + 1, 's').reverse();
      const reentrant = {
        get user(): unknown {
          expect(() => pack([inner, Symbol('s')])).toThrow(/symbol/);
          return roundTrip(inner);
        },
      };
      expect(roundTrip([around, reentrant, around])).toEqual([around, { user: inner }, around]);
      for (const later of [(): unknown => JSON.parse('{'), (): unknown => ({ user: 1, __keys__: 1 })]) {
        let reads = 0;
        const fickle = {
          get user(): unknown {
            return reads++ === 0 ? 1 : later();
          },
        };
        expect(() => pack([around, fickle])).toThrow(/JSON|changed/);
        expect(roundTrip([{ user: 'b' }, around])).toEqual([{ user: 'b' }, around]);
      }
    },
  );

  it('refuses a value with no end, and a flat one that is cut short', () => {
    class Endless {
      toJSON(): unknown {
        return new Endless();
      }
    }
    expect(() => pack(new Endless())).toThrow(/nested more than/);
    const short = Buffer.of(0xc1, 0x92, 1, 0x90);
    expect(() => unpack(short, 0, short.length)).toThrow(/do not make up/);
  });

  it("writes an ordinary value as msgpackr's own bytes", () => {
    const value = { a: [1, 70, 'é😀', { b: null }], at: new Date(1), seen: new Map([[1, new Set([2])]]) };
    expect(Buffer.from(pack(value))).toEqual(new Packr({ useRecords: true, moreTypes: true }).pack(value));
  });
});

it.each(['__proto__', 'constructor', 'toJSON', '__keys__'])(
  'keeps %s as the name of an operator, a source, a state, a key, a field and a part of meta',
  async (name) => {
    const root = tempDir();
    const store = join(root, 'store');
    const job = await openJob({ store, operators: [name] });
    onTestFinished(() => job.close());
    const named = { [name]: '7' };
    await using first = await openBackend({ store, dir: join(root, 'first'), operator: name, shards: 1 });
    first.map(name).set(name, name, 1);
    await job.checkpoint([first], { offsets: named, meta: named });
    await using backend = await openBackend({ store, dir: join(root, 'second'), operator: name, shards: 1 });
    expect(backend.states()).toEqual([{ name, kind: 'map' }]);
    expect([...backend.map(name).entries(name)]).toEqual([[name, 1]]);
    const { offsets, handles } = backend.restored.checkpoint!;
    expect(spell([offsets, handles[0]!.meta])).toEqual(spell([named, named]));
  },
);
