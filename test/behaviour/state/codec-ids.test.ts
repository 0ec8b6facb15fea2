import type { Codec } from 'keygroups';
import { describe, expect, it } from 'vitest';
import { makeFileLog, Rig } from '../../support/changelog/rig.js';
import { emptyBackend, startCluster } from '../../support/cluster.js';
import { coded } from '../../support/coded.js';

function json(id?: string, reads?: string[]): { codec: Codec<unknown> } {
  const encode = (value: unknown): Uint8Array => Buffer.from(JSON.stringify(value));
  return { codec: { id, reads, encode, decode: (bytes) => JSON.parse(Buffer.from(bytes).toString()) } };
}

// The JSON text `7` is also MessagePack for 55.
describe('the default codec', () => {
  it('does not read what a codec with no id wrote', async () => {
    const cluster = await startCluster(1);
    cluster.backends[0]!.value('s', json()).set('k', 7);
    const [backend] = await cluster.rescale(1);
    expect(() => backend!.value('s')).toThrow(coded('CODEC', /"s".*codec of your own/));
    expect(backend!.value('s', json()).get('k')).toBe(7);
  });

  it('keeps out other codecs, unless they name its id in their reads', async () => {
    const cluster = await startCluster(1);
    cluster.backends[0]!.value('s').set('k', 55);
    const [upgraded] = await cluster.rescale(1);
    for (const options of [json(), json('v1')])
      expect(() => upgraded!.value('s', options)).toThrow(
        coded('CODEC', /"keygroups\/msgpack" in its reads/),
      );
    const reader = json('v1', ['keygroups/msgpack']);
    upgraded!.value('s', reader).set('other', 1);
    const [backend] = await cluster.rescale(1);
    for (const options of [{}, json('v1')])
      expect(() => backend!.value('s', options)).toThrow(coded('CODEC'));
    expect(backend!.value('s', reader).get('other')).toBe(1);
  });
});

describe('a codec id', () => {
  it.each(['value', 'map', 'list'] as const)('keeps other codecs out of restored %s state', async (kind) => {
    const cluster = await startCluster(1);
    const [writer] = cluster.backends;
    if (kind === 'value') writer!.value('s', json('v1')).set('k', 7);
    else if (kind === 'map') writer!.map('s', json('v1')).set('k', 'f', 7);
    else writer!.list('s', json('v1')).push('k', 7);
    for (const backend of await cluster.rescale(2)) {
      for (const options of [{}, json(), json('v2'), json('v2', ['v0'])])
        expect(() => backend[kind]('s', options)).toThrow(coded('CODEC', /"s".*"v1"/));
      expect(() => backend[kind]('s', json('v1'))).not.toThrow();
    }
  });

  it('lets in a codec that reads it, and from its first write on asks for both', async () => {
    const cluster = await startCluster(1);
    cluster.backends[0]!.value('s', json('v1')).set('k', 7);
    const [upgraded] = await cluster.rescale(1);
    expect(upgraded!.value('s', json('v2', ['v1'])).update('k', (old) => old)).toBe(7);
    const [backend] = await cluster.rescale(1);
    expect(() => backend!.value('s', json('v1'))).toThrow(coded('CODEC', /"v2"/));
    expect(() => backend!.value('s', json('v2'))).toThrow(coded('CODEC', /"v1"/));
    expect(backend!.value('s', json('v1', ['v2'])).get('k')).toBe(7);
  });

  it('is not recorded by opening, reading, refreshing or deleting, so that program can be rolled back', async () => {
    const cluster = await startCluster(1);
    const state = cluster.backends[0]!.value('s', { ...json('v1'), ttlMs: 1e6 });
    for (const key of ['k', 'other']) state.set(key, 7);
    const [upgraded] = await cluster.rescale(1);
    const newer = upgraded!.value('s', { ...json('v2', ['v1']), ttlMs: 1e9, ttlRefresh: 'read' });
    expect(newer.get('k')).toBe(7);
    newer.delete('other');
    upgraded!.value('unwritten', json('v2'));
    const [backend] = await cluster.rescale(1);
    expect([...backend!.value('s', json('v1')).entries()]).toEqual([['k', 7]]);
    for (const options of [{}, json(), json('v1')])
      expect(backend!.value('unwritten', options).get('k')).toBeUndefined();
  });

  it('can be rolled back after a write, to a program whose codec reads the new id', async () => {
    const cluster = await startCluster(1);
    const prepared = json('v1', ['v2']);
    cluster.backends[0]!.value('s', prepared).set('old', 1);
    (await cluster.rescale(1))[0]!.value('s', json('v2', ['v1'])).set('new', 2);
    const state = (await cluster.rescale(1))[0]!.value('s', prepared);
    expect([state.get('old'), state.get('new')]).toEqual([1, 2]);
  });

  it('can be given to state that was written without one', async () => {
    const backend = await emptyBackend();
    const unnamed = backend.value('s', json());
    unnamed.set('k', 7);
    expect(backend.value('s', json('v1')).get('k')).toBe(7);
    backend.value('s', json('v1')).set('other', 8);
    for (const use of [() => unnamed.get('k'), () => unnamed.set('k', 8), () => unnamed.entries()])
      expect(use).toThrow(coded('CODEC'));
  });

  it('is joined with those of other subtasks by a rescale, whether or not the state is opened', async () => {
    const cluster = await startCluster(2);
    for (let key = 0; key < 20; key++) {
      const owner = cluster.ownerOf(key);
      owner.value('s', json(`v${cluster.backends.indexOf(owner)}`)).set(key, key);
    }
    await cluster.rescale(1);
    const [backend] = await cluster.rescale(1);
    for (const id of ['v0', 'v1']) expect(() => backend!.value('s', json(id))).toThrow(coded('CODEC'));
    expect(() => backend!.value('s', json('v1', ['v0']))).not.toThrow();
  });

  it('goes with a drop, so a state can be rewritten in place', async () => {
    const backend = await emptyBackend();
    const old = backend.value('s', json('v1'));
    for (let key = 0; key < 500; key++) old.set(key, key);
    const entries = old.entries();
    backend.drop('s');
    const state = backend.value('s', json('v2'));
    for (const [key, value] of entries) state.set(key, [value]);
    expect(backend.value('s', json('v2')).get(499)).toEqual([499]);
    expect(() => old.set(0, 0)).toThrow(coded('CODEC'));
  });

  it('comes back when a dropped state is written again', async () => {
    const backend = await emptyBackend();
    const state = backend.value('s', json('v1'));
    backend.drop('s');
    state.set('k', 7);
    expect(() => backend.value('s')).toThrow(coded('CODEC'));
  });

  it.each([{}, { adoptChangelog: true }])(
    'survives a light checkpoint and a replay, with %o',
    async (options) => {
      const rig = new Rig((await makeFileLog(1)).changelog);
      const run = await rig.start();
      await run.snapshot();
      const state = run.backend.value('s', { ...json('v1'), ttlMs: 1e9 });
      state.set('k', 7);
      await run.light();
      state.set('uncommitted', 8);
      await run.flush();
      const { backend } = await rig.start(options);
      expect(() => backend.value('s')).toThrow(coded('CODEC'));
      expect(backend.value('s', json('v1')).get('k')).toBe(7);
    },
  );

  it('is INVALID if it is text but no name, and then no state is made', async () => {
    const backend = await emptyBackend();
    expect(() => backend.value('s', json(''))).toThrow(coded('INVALID', /codec's/));
    expect(backend.states()).toEqual([]);
  });

  it("is not read from a codec's own fields of another type", async () => {
    const backend = await emptyBackend();
    backend.value('s', json(7 as never, 12 as never)).set('k', 'v');
    expect(backend.value('s', json('v1')).get('k')).toBe('v');
  });
});
