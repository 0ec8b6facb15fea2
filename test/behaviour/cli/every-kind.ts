// State of every kind, with deadlines and a custom codec, for commands that must lose none of it.
import { expect } from 'vitest';
import type { Backend, Codec, Key } from 'keygroups';
import { testBackend } from '../../support/cli.js';

const KEYS: Key[] = ['ada', '', '1', 1, 1n, new Uint8Array([0, 1, 255]), 'né\n'];
const ITEMS = Array.from({ length: 100 }, (_, index) => 100 - index);
const codec: Codec<unknown> = {
  id: 'json-1',
  encode: (value) => Buffer.from(JSON.stringify(value)),
  decode: (bytes) => JSON.parse(Buffer.from(bytes).toString()),
};

/** The backend's clock has to stand at 1000. */
export function writeEveryKind(backend: Backend, custom: boolean): void {
  for (const key of KEYS) {
    backend.value('value').set(key, { key });
    backend.value('token', { ttlMs: 10 }).set(key, 'brief');
    backend.map('map').set(key, 1n, 'lasting');
    backend.map('map', { ttlMs: 10 }).set(key, key === 1n ? 'f' : key, 'brief');
    backend.list('list', { ttlMs: 10 }).push(key, 'brief');
    for (const item of ITEMS) backend.list('list').push(key, item);
    backend.timers('timers').set(key, KEYS.indexOf(key) - 3);
    if (custom) backend.value('custom', { codec }).set(key, 7);
  }
}

export async function expectEveryKind(store: string, custom: boolean): Promise<void> {
  let now = 1009;
  const backend = await testBackend({ store, now: () => now });
  const read = (key: Key): unknown[] => [
    backend.value('value').get(key),
    backend.value('token').get(key),
    backend.map('map').get(key, 1n),
    backend.map('map').get(key, key === 1n ? 'f' : key),
    [...backend.list('list').values(key)],
  ];
  for (const key of KEYS) {
    backend.list('list').push(key, 'later');
    expect(read(key)).toEqual([{ key }, 'brief', 'lasting', 'brief', ['brief', ...ITEMS, 'later']]);
    if (custom) expect(backend.value('custom', { codec }).get(key)).toBe(7);
  }
  if (custom) expect(() => backend.value('custom')).toThrow('"json-1"');
  now = 1010;
  for (const key of KEYS)
    expect(read(key)).toEqual([{ key }, undefined, 'lasting', undefined, [...ITEMS, 'later']]);
  expect([...backend.timers('timers').due(9)]).toEqual(KEYS.map((key, at) => ({ key, time: at - 3 })));
}
