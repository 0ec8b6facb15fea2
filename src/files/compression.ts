// RocksDB compresses neither its logs nor its newest tables, and those are what an incremental snapshot
// consists of. So small objects are stored as one Snappy block. Both directions run off the event loop.
import { createRequire } from 'node:module';

type Snappy = typeof import('snappy');

let loaded: Snappy | undefined;

/** Loads on first use, like RocksDB. */
const snappy = (): Snappy => (loaded ??= createRequire(import.meta.url)('snappy') as Snappy);

/** Undefined if it would save less than a tenth. */
export async function compress(bytes: Buffer): Promise<Buffer | undefined> {
  const packed = await snappy().compress(bytes);
  return packed.length < 0.9 * bytes.length ? packed : undefined;
}

/** Undefined if it is not a Snappy block. */
export function decompress(packed: Uint8Array): Promise<Buffer | undefined> {
  return (snappy().uncompress(packed, { asBuffer: true }) as Promise<Buffer>).catch(() => undefined);
}
