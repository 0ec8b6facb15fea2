// An object is written to a temporary file and gets its name once it is whole. Any store may take that file
// for a crashed writer's and remove it, so a writer that finds it gone writes it again.
import { randomUUID } from 'node:crypto';
import { type FileHandle, mkdir, open, readdir, stat, unlink } from 'node:fs/promises';
import { join } from 'node:path';
import { hasCode } from '../../base/errors.js';

const TEMP_FILE = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\.tmp$/;
/** Each store clears recent files only once, so only a crowd of new stores makes a writer start again. */
const MAX_WRITES = 100;
const COPY_BYTES = 2 ** 20;

type Chunks = AsyncIterable<Uint8Array> | Iterable<Uint8Array>;

/** Writes and syncs a file in `folder`, and has `publish` link or rename it. No temporary file stays. */
export async function viaTempFile<T>(
  folder: string,
  chunks: Chunks,
  signal: AbortSignal | undefined,
  publish: (temp: string) => Promise<T>,
): Promise<T> {
  // The chunks can be read only once, but a file that was removed can still be read while it is open.
  let first: FileHandle | undefined;
  try {
    for (let writes = 1; ; writes++) {
      const temp = join(folder, `${randomUUID()}.tmp`);
      await mkdir(folder, { recursive: true });
      const file = await open(temp, 'wx+');
      const source = first ? contentsOf(first) : chunks;
      first ??= file;
      let isWritten = false;
      try {
        await writeAndSync(file, source);
        isWritten = true;
        signal?.throwIfAborted();
        return await publish(temp);
      } catch (error) {
        if (!isWritten || !hasCode(error, 'ENOENT') || writes === MAX_WRITES) throw error;
      } finally {
        await unlink(temp).catch(() => {});
        if (file !== first) await file.close();
      }
    }
  } finally {
    await first?.close();
  }
}

/** Removes what crashed writers left. It is only tidying, so a failure is left for the next call. */
export async function clearTempFiles(folder: string, writtenBeforeMs: number = Infinity): Promise<void> {
  const clear = async (path: string): Promise<void> => {
    if ((await stat(path)).mtimeMs < writtenBeforeMs) await unlink(path);
  };
  for (const entry of await readdir(folder).catch(() => [])) {
    if (TEMP_FILE.test(entry)) await clear(join(folder, entry)).catch(() => {});
  }
}

async function writeAndSync(file: FileHandle, chunks: Chunks): Promise<void> {
  for await (const chunk of chunks) {
    // A disk that is filling up takes part of a chunk, and fails only on the rest.
    for (let offset = 0; offset < chunk.length;) offset += (await file.write(chunk, offset)).bytesWritten;
  }
  await file.datasync();
}

async function* contentsOf(file: FileHandle): AsyncGenerator<Uint8Array> {
  const buffer = Buffer.allocUnsafe(COPY_BYTES);
  for (let position = 0; ;) {
    const { bytesRead } = await file.read(buffer, 0, buffer.length, position);
    if (bytesRead === 0) return;
    position += bytesRead;
    yield buffer.subarray(0, bytesRead);
  }
}
