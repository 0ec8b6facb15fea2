// Buffers for moving files. V8 answers every few dozen megabytes of new buffers with a full collection of
// the caller's heap, so they are used again.

export const CHUNK_BYTES = 2 ** 20;
const MAX_SPARE_CHUNKS = 32;

const spare: Buffer[] = [];

/** After a failure the buffer is not used again: an aborted store may still write to it. */
export async function withChunk<T>(use: (chunk: Buffer) => Promise<T>): Promise<T> {
  const chunk = spare.pop() ?? Buffer.allocUnsafeSlow(CHUNK_BYTES);
  const result = await use(chunk);
  if (spare.length < MAX_SPARE_CHUNKS) spare.push(chunk);
  return result;
}
