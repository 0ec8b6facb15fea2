import { rmSync, truncateSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { directoryStore, KeyGroupsError, type ObjectStore } from 'keygroups';
import { verify } from '../../../src/admin/verify.js';
import { checkpointName, headName } from '../../../src/format/objects.js';
import { flipByte, json, keygroups, testBackend, threeCheckpoints, uploadsOf } from '../../support/cli.js';

const options = { signal: new AbortController().signal };

/** A store that runs `before` ahead of each read of a data object. */
function watched(path: string, before: (name: string) => unknown): ObjectStore {
  const store = directoryStore(path);
  return {
    ...store,
    async get(name, getOptions) {
      if (name.startsWith('data/')) await before(name);
      return store.get(name, getOptions);
    },
  };
}

describe('verify', () => {
  it('names each bad object with the checkpoints that need it', async () => {
    const { store, checkpoints, ids } = await threeCheckpoints();
    const [second, third] = [uploadsOf(checkpoints[1]!)[0]!, uploadsOf(checkpoints[2]!)[0]!];
    flipByte(join(store, second));
    rmSync(join(store, third));

    const { code, stdout, stderr } = await keygroups(['verify', store]);
    expect(code).toBe(3);
    expect(stdout).toContain(`${second} fails its checksum; it affects ${ids[1]}, ${ids[2]}\n`);
    expect(stdout).toContain(`${third} is missing; it affects ${ids[2]}\n`);
    expect(stderr).toMatch(/^keygroups: .* has 2 bad objects; `keygroups recover`.*\n$/);
    expect(await json(['verify', store, '--checkpoint', `${ids[0]}`])).toEqual({
      ok: true,
      checkpoints: [{ id: ids[0], status: 'intact' }],
      objects: 1,
      bytes: checkpoints[0]!.bytes,
      damage: [],
    });
  });

  it('goes on past a damaged head and a damaged record', async () => {
    const { store, checkpoints, ids } = await threeCheckpoints();
    const last = uploadsOf(checkpoints[2]!)[0]!;
    flipByte(join(store, headName(ids[2]!)));
    flipByte(join(store, checkpointName(ids[0]!)));
    truncateSync(join(store, last), 1);

    const { code, stdout } = await keygroups(['verify', store, '--json']);
    expect(code).toBe(3);
    expect(JSON.parse(stdout)).toMatchObject({
      ok: false,
      checkpoints: [{ status: 'damaged' }, { status: 'intact' }, { status: 'damaged' }],
      damage: [
        { object: headName(ids[2]!), fault: 'fails its checksum', checkpoints: ids },
        { object: checkpointName(ids[0]!), fault: 'fails its checksum', checkpoints: [ids[0]] },
        {
          object: last,
          fault: expect.stringMatching(/^has only 1 of its \d+ bytes$/),
          checkpoints: [ids[2]],
        },
      ],
    });
  });

  it('reads a shared object once', async () => {
    const { store, checkpoints } = await threeCheckpoints();
    const reads: string[] = [];
    await verify(
      watched(store, (name) => reads.push(name)),
      undefined,
      options,
    );
    expect(reads.sort()).toEqual(checkpoints.flatMap(uploadsOf));
  });

  it('does not take checkpoints that expire meanwhile for damaged', async () => {
    const { store, job } = await threeCheckpoints();
    const fresh = await testBackend({ store, from: null });
    const ids: number[] = [];
    const expireAll = async (): Promise<void> => {
      fresh.value('clicks').set('bob', 1);
      while (ids.length < 3) ids.push((await job.checkpoint([fresh])).id);
      await job.collect();
    };
    let expiring: Promise<void> | undefined;
    const result = await verify(
      watched(store, () => (expiring ??= expireAll())),
      undefined,
      options,
    );
    expect(result).toMatchObject({ ok: true, checkpoints: ids.map((id) => ({ id, status: 'intact' })) });
  });

  it('does not take an outage for damage', async () => {
    const { store } = await threeCheckpoints();
    const down = watched(store, () => Promise.reject(new KeyGroupsError('UNAVAILABLE', 'Down; retry')));
    await expect(verify(down, undefined, options)).rejects.toMatchObject({ code: 'UNAVAILABLE' });
  });
});
