import type { Command } from 'commander';
import { copyCheckpoint } from '../../admin/copy.js';
import { DATA_NAME } from '../../format/objects.js';
import type { ObjectStore } from '../../store/object-store.js';
import {
  changelogOption,
  checkpointOption,
  type Context,
  defineCommand,
  type StoreOptions,
  keyGroupCount,
} from '../define.js';
import { count, formatBytes } from '../terminal.js';
import { assertReadable, locateCheckpoints } from '../locate.js';
import type { Place } from '../partitions.js';
import { type Report, reportCopies } from '../report.js';

interface Options extends StoreOptions {
  keyGroups?: number;
}

export function addCopy(program: Command, context: Context): void {
  defineCommand(program, 'copy', {
    summary: 'copy a checkpoint to a new store, optionally with other key groups',
    description:
      'Copy one checkpoint to an empty location, checking every byte. The copy is a store of its own, on ' +
      'which a job can be opened. With --key-groups, or for a light checkpoint, the state is rebuilt in TMPDIR.',
    examples: [
      'copy ./checkpoints ./savepoints/before-upgrade',
      'copy s3://bucket/jobs/clicks ./clicks --checkpoint 1000000007',
      'copy ./checkpoints ./wider --key-groups 1024',
    ],
  })
    .argument('<to>', 'an empty location')
    .addOption(checkpointOption())
    .addOption(changelogOption())
    .option('--key-groups <n>', "the copy's number of key groups (default: the same)", keyGroupCount)
    .action((location: string, to: string, options: Options) => {
      const check = async (places: readonly Place[]): Promise<void> =>
        (await locateCheckpoints(places, options, context.signal)).forEach(assertReadable);
      return reportCopies(
        location,
        to,
        options,
        context,
        (place, target) => copy(place, target, options, context),
        check,
      );
    });
}

async function copy(
  place: Place,
  to: ObjectStore,
  options: Options,
  { terminal, signal }: Context,
): Promise<Report> {
  const { checkpoint, changelogs } = (await locateCheckpoints([place], options, signal))[0]!;
  const { id, bytes, keyGroups } = await copyCheckpoint({
    store: metered(place.store, (done) => terminal.progress('Copying', done, checkpoint.bytes || undefined)),
    to,
    id: checkpoint.id,
    keyGroups: options.keyGroups,
    fromChangelog: changelogs,
    signal,
  });
  const change = keyGroups === checkpoint.keyGroups ? '' : `, with ${count(keyGroups, 'key group')}`;
  return {
    json: { checkpointId: id, to: to.location, bytes },
    lines: [`Copied checkpoint ${id}, ${formatBytes(bytes)}, to ${to.location}${change}.`],
  };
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
