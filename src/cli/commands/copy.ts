import type { Command } from 'commander';
import { DATA_NAME } from '../../checkpoint/names.js';
import { copyCheckpoint } from '../../admin/copy.js';
import { resolveStore } from '../../store/location.js';
import type { ObjectStore } from '../../store/object-store.js';
import { checkpointOption, type Context, defineCommand } from '../define.js';
import { formatBytes } from '../format.js';
import { locateSnapshot } from '../locate.js';

export function addCopy(program: Command, { terminal, signal }: Context): void {
  defineCommand(program, 'copy', {
    summary: 'copy a checkpoint to a new store, as a savepoint',
    description:
      'Copy one checkpoint to an empty location, checking every byte. The copy is a store of its own, on ' +
      'which a job can be opened. To finish an interrupted copy, run it again for the same checkpoint.',
    examples: [
      'copy ./checkpoints ./savepoints/before-upgrade',
      'copy s3://bucket/jobs/clicks ./clicks --checkpoint 1000000007',
    ],
  })
    .argument('<to>', 'an empty location')
    .addOption(checkpointOption())
    .action(async (location: string, to: string, options: { json?: boolean; checkpoint?: number }) => {
      const target = resolveStore(to);
      const { store, checkpoint } = await locateSnapshot(location, options.checkpoint, signal);
      const { id, bytes } = checkpoint;
      const source = metered(store, (done) => terminal.progress('Copying', done, bytes));
      await copyCheckpoint({ store: source, to: target, id, signal });
      if (options.json) return terminal.json({ checkpointId: id, to: target.location, bytes });
      await terminal.lines([`Copied checkpoint ${id}, ${formatBytes(bytes)}, to ${target.location}.`]);
    });
}

/** The store, reporting how many bytes of data have been read from it so far. */
function metered(store: ObjectStore, onRead: (doneBytes: number) => void): ObjectStore {
  let done = 0;
  async function* counted(chunks: AsyncIterable<Uint8Array>): AsyncGenerator<Uint8Array> {
    for await (const chunk of chunks) {
      onRead((done += chunk.length));
      yield chunk;
    }
  }
  return {
    ...store,
    async get(name, options) {
      const chunks = await store.get(name, options);
      return chunks && DATA_NAME.test(name) ? counted(chunks) : chunks;
    },
  };
}
