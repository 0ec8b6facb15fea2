import { open } from 'node:fs/promises';
import { addAbortSignal, type Readable } from 'node:stream';
import { hasCode, KeyGroupsError, typed } from '../base/errors.js';
import type { Context } from './define.js';

/** The bytes of a file, or of stdin for `-`, with progress on the terminal. */
export async function* readInput(
  path: string,
  label: string,
  { terminal, signal }: Context,
): AsyncGenerator<Buffer> {
  try {
    const file = path === '-' ? undefined : await open(path);
    const total = (await file?.stat())?.size || undefined; // A pipe has no size.
    const stream: Readable = file?.createReadStream() ?? terminal.streams.stdin;
    let done = 0;
    for await (const chunk of addAbortSignal(signal, stream) as AsyncIterable<Buffer>) {
      yield chunk;
      terminal.progress(label, (done += chunk.length), total);
    }
  } catch (cause) {
    if (!hasCode(cause, 'ENOENT')) throw typed(cause, `read ${path}`, signal);
    throw new KeyGroupsError('NOT_FOUND', `${path} does not exist; check the path, or give - for stdin`, {
      cause,
    });
  }
}
