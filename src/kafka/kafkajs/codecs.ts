import type { CompressionCodecs } from 'kafkajs';

type Decompress = (bytes: Buffer) => Promise<Buffer>;

/** Java wraps Snappy blocks in a frame: | these 8 bytes | two versions: i32 | ( length: i32 | block )* | */
const XERIAL_MAGIC = Buffer.from('\x82SNAPPY\0', 'latin1');
const XERIAL_HEADER_BYTES = 16;

/** By the number in a batch's attributes. kafkajs brings only gzip, which is 1. */
const BUILT_IN: Readonly<Record<number, Decompress>> = {
  2: unsnappy,
  3: async (bytes) => (await import('lz4-napi')).decompressFrameSync(bytes),
  4: async (bytes) => Buffer.from((await import('fzstd')).decompress(bytes)),
};

/** A codec that the user has registered with kafkajs comes first. */
export function decompress(
  registry: typeof CompressionCodecs,
  codec: number,
  bytes: Buffer,
): Promise<Buffer> {
  let registered: { decompress: Decompress };
  try {
    registered = registry[codec as keyof typeof registry]();
  } catch {
    return BUILT_IN[codec]!(bytes); // kafkajs fills the places of the codecs that it lacks with functions that throw.
  }
  return registered.decompress(bytes);
}

async function unsnappy(bytes: Buffer): Promise<Buffer> {
  const { uncompressSync } = await import('snappy');
  const block = (compressed: Buffer): Buffer => uncompressSync(compressed, { asBuffer: true }) as Buffer;
  if (!bytes.subarray(0, XERIAL_MAGIC.length).equals(XERIAL_MAGIC)) return block(bytes);
  const blocks: Buffer[] = [];
  for (let at = XERIAL_HEADER_BYTES; at < bytes.length;) {
    const end = at + 4 + bytes.readUInt32BE(at);
    blocks.push(block(bytes.subarray(at + 4, end)));
    at = end;
  }
  return Buffer.concat(blocks);
}
