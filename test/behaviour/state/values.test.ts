// What the default codec does with values that msgpackr alone would turn into something else.
import { runInNewContext, runInThisContext } from 'node:vm';
import { expect, it } from 'vitest';
import { type Backend, keyGroupOf } from 'keygroups';
import { emptyBackend } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

class Secret {
  readonly #value = 1;
  get value(): number {
    return this.#value;
  }
}

const foreign = (source: string): never => runInNewContext(`(${source})`) as never;

function unsupported(backend: Backend): [unknown, string][] {
  return [
    [Promise.resolve(1), 'a promise'],
    [foreign('Promise.resolve(1)'), 'a promise'],
    [foreign('new (class Query { table = 1; then() {} })()'), 'a promise'],
    [() => 1, 'a function'],
    [Symbol('s'), 'a symbol'],
    [backend.list('source').values('k'), 'an iterator'],
    [[1].values(), 'an iterator'],
    [new Map([[1, 2]]).keys(), 'an iterator'],
    [foreign('(function* () {})()'), 'an iterator'],
    [foreign('(async function* () {})()'), 'an iterator'],
    [new URLSearchParams('a=1'), 'an instance of URLSearchParams'],
    [new Secret(), 'an instance of Secret'],
    [foreign('new (class Bare { #value = 1 })()'), 'an instance of Bare'],
    [new WeakMap(), 'an instance of WeakMap'],
    [new Blob(['a']), 'an instance of Blob'],
    [new SharedArrayBuffer(1), 'an instance of SharedArrayBuffer'],
    [Object.create({ inherited: 1 }), 'an instance of Object'],
    [Object('text'), 'a primitive'],
  ];
}

it('refuses what it cannot keep, at any depth, names the path and writes nothing', async () => {
  const backend = await emptyBackend({ shards: 1 });
  const [value, map, list] = [backend.value('v'), backend.map('m'), backend.list('l')];
  value.set('k', 'before');
  for (const [part, what] of unsupported(backend)) {
    const places: [unknown, string][] = [
      [part, 'value'],
      [{ order: { items: [0, part] } }, 'value.order.items[1]'],
      [{ 'a b': new Map([['id', new Set([part])]]) }, 'value["a b"].get("id")[0]'],
      [new Map([[part, 1]]), 'value.keys()[0]'],
      [new Error('e', { cause: part }), 'value.cause'],
    ];
    for (const [whole, path] of places) {
      const refusal = expect.objectContaining({
        code: 'CODEC',
        message: expect.stringContaining(`: ${path} is ${what}`),
      });
      expect(() => value.set('k', whole)).toThrow(refusal);
      expect(() => map.set('k', 'f', whole)).toThrow(refusal);
      expect(() => list.pushAll('k', [1, whole])).toThrow(refusal);
    }
  }
  expect([value.get('k'), ...map.keys(), ...list.keys()]).toEqual(['before']);
});

it('refuses a part that is nested very deep, with a short message', async () => {
  const state = (await emptyBackend({ shards: 1 })).value('v');
  let value: unknown = { last: Promise.resolve() };
  for (let depth = 0; depth < 5000; depth++) value = [value];
  expect(() => state.set('k', value)).toThrow(coded('CODEC', /^.{0,150}\.last is a promise/));
});

it('refuses a promise whatever the codec, and lets no async callback end the process', async () => {
  const fail = (): never => Promise.reject(new Error('mine')) as never;
  const backend = await emptyBackend({ shards: 1, now: fail });
  const codec = { encode: (value: unknown) => Buffer.from(JSON.stringify(value)), decode: String };
  expect(() => backend.value('json', { codec }).set('k', Promise.resolve())).toThrow(coded('CODEC', /await/));
  expect(() => backend.value('c', { codec: { ...codec, encode: fail } }).set('k', '')).toThrow(
    coded('CODEC'),
  );
  expect(() => backend.value('v').update('k', fail)).toThrow(coded('INVALID', /promise/));
  expect(() => backend.value('v', { ttlMs: 1 }).set('k', 1)).toThrow(coded('INVALID', /now\(\)/));
});

it('keeps every supported kind, whichever context or subclass made it', async () => {
  const state = (await emptyBackend({ shards: 1 })).value('v');
  const named = (name: string): Error => Object.assign(new Error('e', { cause: 1 }), { name });
  const kinds: [string, unknown][] = [
    ['new Map([[1, { a: new Set([2]) }]])', new Map([[1, { a: new Set([2]) }]])],
    ['new (class extends Map {})([[1, 2]])', new Map([[1, 2]])],
    ['new Date(5)', new Date(5)],
    ['/a/g', /a/g],
    ['new Uint8Array([0, 1, 2]).subarray(1)', new Uint8Array([1, 2])],
    ['new Uint8Array(300)', new Uint8Array(300)],
    ['new Float64Array([0, 0.5]).subarray(1)', new Float64Array([0.5])],
    ['new (class extends Int16Array {})([-1])', new Int16Array([-1])],
    ['new Uint8Array([7]).buffer', new Uint8Array([7]).buffer],
    ['new DataView(new Uint8Array([7, 8]).buffer, 1)', new DataView(new Uint8Array([8]).buffer)],
    ['new TypeError("e", { cause: 1 })', new TypeError('e', { cause: 1 })],
    ['Object.assign(new Error("e", { cause: 1 }), { name: "__proto__" })', named('__proto__')],
    ['{ a: [1, {}], b: Object.create(null) }', { a: [1, {}], b: {} }],
    ['new (class Empty {})()', {}],
  ];
  for (const [source, expected] of kinds) {
    for (const made of [foreign(source), runInThisContext(`(${source})`)]) {
      state.set('alone', made);
      state.set('within', { list: [made] });
      expect([state.get('alone'), state.get('within')], source).toStrictEqual([
        expected,
        { list: [expected] },
      ]);
    }
  }
});

it('takes bytes of another context as a key and as a field', async () => {
  const backend = await emptyBackend({ shards: 1 });
  const [theirs, ours] = [foreign('new Uint8Array([0, 200])'), new Uint8Array([0, 200])];
  const map = backend.map('m');
  map.set(theirs, theirs, 1);
  backend.timers('t').set(theirs, 5);
  await backend.ready([theirs]);
  expect(keyGroupOf(theirs)).toBe(keyGroupOf(ours));
  expect([...map.entries(ours, { start: theirs })]).toEqual([[ours, 1]]);
  expect(backend.timers('t').peek()).toEqual({ key: ours, time: 5 });
});
