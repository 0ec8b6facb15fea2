import { randomBytes, randomUUID } from 'node:crypto';
import { existsSync, mkdirSync, readdirSync, readlinkSync, rmSync, utimesSync, writeFileSync } from 'node:fs';
import type { FileHandle } from 'node:fs/promises';
import { basename, dirname, join } from 'node:path';
import { beforeEach, describe, expect, it } from 'vitest';
import { directoryStore, DurableFolder } from '../../../src/store/directory-store.js';
import { interceptFsPromises } from '../../support/intercepted-calls.js';
import { tempDir } from '../../support/temp-dir.js';
import { calls, holds, MiB, namesIn, put } from '../../support/stores.js';

/** Records the real calls that durability rests on, and lets a test act just before each. */
const disk = { trace: [] as string[], before: (_step: string): unknown => undefined };

async function traced(step: string, call: () => Promise<void>): Promise<void> {
  disk.trace.push(step);
  await disk.before(step);
  await call();
}

beforeEach(() => {
  disk.trace = [];
  disk.before = () => {};
  for (const name of ['link', 'rename'] as const)
    interceptFsPromises(name, (real, from: string, to: string) =>
      traced(`${name} ${to}`, () => real(from, to)),
    );
  interceptFsPromises('open', async (open, path: string, ...rest) => {
    const file: FileHandle = await open(path, ...rest);
    for (const method of ['sync', 'datasync'] as const) {
      const call = file[method].bind(file);
      file[method] = () => traced(`sync ${path.endsWith('.tmp') ? 'temp' : path}`, call);
    }
    const write = file.write.bind(file) as (...args: unknown[]) => Promise<never>;
    file.write = async (...args: unknown[]) => {
      await disk.before('write');
      return write(...args);
    };
    return file;
  });
});

const tempFolderOf = (root: string): string => join(root, '.keygroups~tmp');

describe('durability', () => {
  it('syncs new parents, then the file, links it, and syncs its folder', async () => {
    const base = tempDir();
    await directoryStore(join(base, 'a/b')).create('heads/1', Buffer.of(1));
    const steps = disk.trace.filter((step) => step.includes(base) || step === 'sync temp');
    expect(steps.map((step) => step.replace(base, '.'))).toEqual([
      'sync ./a/b',
      'sync ./a',
      'sync .',
      'sync temp',
      'link ./a/b/heads/1',
      'sync ./a/b/heads',
    ]);
  });

  it('syncs the folder after a put, a lost create and a delete', async () => {
    const root = tempDir();
    const store = directoryStore(root);
    await put(store, 'data/1', Buffer.of(1));
    expect(disk.trace.slice(-3)).toEqual(['sync temp', `rename ${root}/data/1`, `sync ${root}/data`]);
    expect(await store.create('data/1', Buffer.of(2))).toBe(false);
    expect(disk.trace.at(-1)).toBe(`sync ${root}/data`);
    disk.trace = [];
    await store.delete(['data/1']);
    expect(disk.trace).toEqual([`sync ${root}/data`]);
  });

  it('shares the next sync of a folder, and never one that has begun', async () => {
    const folder = new DurableFolder(tempDir());
    let latecomers: Promise<void>[] | undefined;
    disk.before = () => void (latecomers ??= [folder.sync(), folder.sync(), folder.sync()]);
    await folder.sync();
    await Promise.all(latecomers!);
    expect(disk.trace).toHaveLength(2);
  });
});

describe('temporary files', () => {
  it('clears its own leftovers and nothing else', async () => {
    const root = tempDir();
    mkdirSync(tempFolderOf(root));
    for (const name of [`${randomUUID()}.tmp`, 'notes.tmp'])
      writeFileSync(join(tempFolderOf(root), name), '');
    await directoryStore(root).create('heads/1', Buffer.of(1));
    expect(readdirSync(tempFolderOf(root))).toEqual(['notes.tmp']);
  });

  it('clears on delete only the leftovers that are old', async () => {
    const root = tempDir();
    mkdirSync(tempFolderOf(root));
    const [old, recent] = [`${randomUUID()}.tmp`, `${randomUUID()}.tmp`];
    for (const name of [old, recent]) writeFileSync(join(tempFolderOf(root), name), '');
    utimesSync(join(tempFolderOf(root), old), 1, 1);
    await directoryStore(root).delete(['data/1']);
    expect(readdirSync(tempFolderOf(root))).toEqual([recent]);
  });

  it('finishes a put whose file other stores clear, though its body can be read only once', async () => {
    const root = tempDir();
    const rivals = ['epochs/1', 'epochs/2'];
    disk.before = async (step) => {
      const rival = step.endsWith('data/1') && rivals.pop();
      if (rival) await directoryStore(root).create(rival, Buffer.of(2));
    };
    const bytes = randomBytes(2 * MiB + 1);
    await put(directoryStore(root), 'data/1', bytes);
    expect(rivals).toEqual([]);
    expect(await holds(directoryStore(root), 'data/1', bytes)).toBe(true);
    expect(readdirSync(tempFolderOf(root))).toEqual([]);
  });

  it('writes again when other stores clear its file', async () => {
    const root = tempDir();
    const rivals = ['epochs/1', 'epochs/2', 'epochs/3'];
    disk.before = async (step) => {
      const rival = step.endsWith('heads/1') && rivals.pop();
      if (rival) await directoryStore(root).create(rival, Buffer.of(2));
    };
    const store = directoryStore(root);
    expect(await store.create('heads/1', Buffer.of(1))).toBe(true);
    expect(disk.trace.filter((step) => step.endsWith('heads/1'))).toHaveLength(4);
    expect(await holds(store, 'heads/1', Buffer.of(1))).toBe(true);
  });
});

describe('a full disk', () => {
  const full = { code: 'UNAVAILABLE', message: expect.stringContaining('free some disk space') };

  it.each(['write', 'sync temp', 'rename'])(
    'fails a put at its %s, and leaves what was there',
    async (at) => {
      const root = tempDir();
      const store = directoryStore(root);
      await put(store, 'data/1', Buffer.of(1));
      disk.before = (step) => {
        if (step.startsWith(at)) throw Object.assign(new Error('full'), { code: 'ENOSPC' });
      };
      await expect(put(store, 'data/1', Buffer.alloc(MiB))).rejects.toMatchObject(full);
      expect(await holds(store, 'data/1', Buffer.of(1))).toBe(true);
      expect(readdirSync(tempFolderOf(root))).toEqual([]);
    },
  );

  it.each(['create', 'put'])('fails a %s when it shows only at the sync', async (call) => {
    const root = tempDir();
    const store = directoryStore(root);
    disk.before = (step) => {
      if (step === 'sync temp' || step.endsWith('data/1'))
        throw Object.assign(new Error('full'), { code: 'ENOSPC' });
    };
    await expect(calls[call]!(store)).rejects.toMatchObject(full);
    expect(
      readdirSync(root, { recursive: true, withFileTypes: true }).filter((entry) => entry.isFile()),
    ).toEqual([]);
    disk.before = () => {};
    expect(await calls[call]!(store)).not.toBe(false);
  });
});

describe('the root', () => {
  it('is not made by reading or deleting', async () => {
    const root = join(tempDir(), 'missing');
    for (const call of ['get', 'list', 'delete']) await calls[call]!(directoryStore(root));
    expect(existsSync(root)).toBe(false);
  });

  it.each(Object.entries(calls))('is invalid for %s when it is a file', async (_, call) => {
    const root = join(tempDir(), 'file');
    writeFileSync(root, '');
    const message = expect.stringContaining(root);
    await expect(call(directoryStore(root))).rejects.toMatchObject({ code: 'INVALID', message });
  });

  it('is made again after it was removed', async () => {
    const root = join(tempDir(), 'store');
    const store = directoryStore(root);
    for (let round = 0; round < 2; round++) {
      rmSync(root, { recursive: true, force: true });
      expect(await store.create('data/a', Buffer.of(1))).toBe(true);
      await put(store, 'heads/a', Buffer.of(1));
    }
    writeFileSync(join(root, 'data/copy of a'), '');
    expect(await namesIn(store, 'data')).toEqual(['data/a']);
  });
});

describe('reading', () => {
  it("yields views of the caller's buffer", async () => {
    const store = directoryStore(tempDir());
    await put(store, 'data/a', Buffer.alloc(10));
    const buffer = new Uint8Array(4);
    const chunks: Uint8Array[] = [];
    for await (const chunk of (await store.get('data/a', { buffer }))!) chunks.push(chunk);
    expect(chunks.map((chunk) => chunk.buffer === buffer.buffer && chunk.length)).toEqual([4, 4, 2]);
  });

  it.skipIf(process.platform !== 'linux')('closes the file of an unstarted or broken-off read', async () => {
    const root = tempDir();
    const store = directoryStore(root);
    await put(store, 'data/a', Buffer.alloc(3 * MiB));
    const openFiles = (): string[] =>
      readdirSync('/proc/self/fd')
        .map((fd) => `/proc/self/fd/${fd}`)
        .filter((link) => existsSync(link))
        .map((link) => readlinkSync(link))
        .filter((path) => dirname(path) === join(root, 'data'))
        .map((path) => basename(path));
    for (const isStarted of [false, true]) {
      const chunks = (await store.get('data/a'))![Symbol.asyncIterator]();
      if (isStarted) await chunks.next();
      expect(openFiles()).toEqual(['a']);
      await chunks.return!();
      expect(openFiles()).toEqual([]);
    }
  });
});
