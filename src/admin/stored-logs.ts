import { decompress } from '../files/compression.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import { contentOf, type StoredPart, type StoredShard } from '../format/handle.js';
import { formatRange } from '../format/key-groups.js';
import { gapIn, LogReader, type Writes } from '../rocksdb/write-log.js';

/** Finds the writes that are missing from checkpoints whose objects all pass their checksums. */
export class StoredLogs {
  /** By object, where in its log each part starts. */
  readonly #offsets = new Map<string, number>();
  readonly #writes = new Map<string, readonly Writes[]>();

  constructor(records: readonly CheckpointRecord[]) {
    for (const log of records.flatMap(shardsOf).flatMap((shard) => shard.logs)) {
      let offset = 0;
      for (const part of log.parts) {
        this.#offsets.set(part.object, offset);
        offset += contentOf(part).size;
      }
    }
  }

  /** Passes an object's bytes on. If it is part of a log, notes the writes that it holds. */
  async *reading(part: StoredPart, chunks: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
    const offset = this.#offsets.get(part.object);
    if (offset === undefined) return yield* chunks;
    const reader = new LogReader(offset);
    const packed: Buffer[] = [];
    for await (const chunk of chunks) {
      if (part.snappy) packed.push(Buffer.from(chunk));
      else reader.read(chunk);
      yield chunk;
    }
    if (part.snappy) reader.read((await decompress(Buffer.concat(packed))) ?? Buffer.alloc(0));
    this.#writes.set(part.object, reader.writes);
  }

  /** Says which writes the checkpoint lacks, if any. Shards with a log that could not be read are left out. */
  gapIn(record: CheckpointRecord): string | undefined {
    for (const shard of shardsOf(record)) {
      const logged = shard.logs.flatMap((log) => log.parts).map((part) => this.#writes.get(part.object));
      const gap = logged.every((writes) => writes !== undefined) && gapIn(shard, logged.flat());
      if (gap) return `lacks writes ${gap.first} to ${gap.last} of shard ${formatRange(shard.range)}`;
    }
    return undefined;
  }
}

function shardsOf(record: CheckpointRecord): StoredShard[] {
  return record.handles.flatMap((handle) => handle.shards);
}
