import { localDamage, writesIn, type Cut, type LocalFile } from '../files/cut.js';
import type { Upload } from '../files/upload.js';
import { kindOf, type StoredPart, type StoredShard, sumOfSizes } from '../format/handle.js';
import { formatRange } from '../format/key-groups.js';
import { gapIn } from '../rocksdb/write-log.js';

/**
 * New tables are compressed only while they are at most this share of their shard's. Off a whole shard it
 * would take only a tenth, and each restore would pay for the buffers and the decompression.
 */
const INCREMENT_SHARE = 0.5;

/** Uploads what the store lacks of a cut, and proves that the result holds every write before the barrier. */
export async function storeCut(cut: Cut, upload: Upload): Promise<StoredShard> {
  const newTables = cut.tables.filter(({ file }) => file.copies.length === 0);
  const isIncrement = sumOfSizes(newTables) <= INCREMENT_SHARE * sumOfSizes(cut.tables);
  const stored = async <T extends { file: LocalFile; size: number }>({
    file,
    ...rest
  }: T): Promise<Omit<T, 'file'> & { id: string; parts: StoredPart[] }> => {
    const kind = kindOf(rest);
    const parts = await upload.file(file, rest.size, kind, kind === 'log' || isIncrement);
    return { id: file.id, ...rest, parts };
  };
  const [tables, logs] = await Promise.all([
    Promise.all(cut.tables.map(stored)),
    Promise.all(cut.logs.map(stored)),
  ]);

  const logged = logs.flatMap((log) => log.parts).flatMap((part) => writesIn.get(part) ?? []);
  const gap = gapIn(cut, logged);
  if (!gap) return { ...cut, tables, logs };
  throw localDamage(
    `The local logs of shard ${formatRange(cut.range)} have lost writes ${gap.first} to ${gap.last}`,
  );
}
