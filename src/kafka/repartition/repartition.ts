import { moveRows, RowWriter, withScratchBackend, withScratchBackends } from '../../admin/stored-rows.js';
import { assertNewStore, commitFirst, FILL_MEMORY_BYTES, uploadRows } from '../../admin/new-store.js';
import { describe, KeyGroupsError, typed } from '../../base/errors.js';
import type { HandleRecord } from '../../format/handle.js';
import { IDS_PER_EPOCH } from '../../format/objects.js';
import type { ObjectStore } from '../../store/object-store.js';
import type { KafkaConnection } from '../client/types.js';
import { MIN_PARTITION_MEMORY_BYTES } from '../runtime/memory-shares.js';
import { OUTBOX_STATE, outboxSpan } from '../runtime/outbox.js';
import { expectState } from '../runtime/partition-stores.js';
import { sourceRecord } from '../runtime/source-record.js';
import { checkOptions, type RepartitionOptions, type Settings } from './options.js';
import { inexact, type Source, type Survey, survey } from './survey.js';

/**
 * Copies a stopped job's state to a new store, with each key in the partition that its messages go to from now
 * on. It is INEXACT if the job could then miss a message, or handle one without its key's state. The old store
 * is only read.
 */
export async function repartition(options: RepartitionOptions): Promise<void> {
  const settings = checkOptions(options);
  try {
    const connection = await settings.client.connect();
    await moveState(settings, connection).finally(() => connection.close());
  } catch (error) {
    throw typed(error, `repartition the state of ${settings.group}`, settings.signal);
  }
}

async function moveState(settings: Settings, connection: KafkaConnection): Promise<void> {
  const { to, signal } = settings;
  // 1. Check.
  const before = await survey(settings, connection);
  for (const partition of before.starts.keys())
    await assertNewStore(await to.stores.find(partition, signal), signal);
  for (const source of before.sources) await assertAllSent(source, signal);

  // 2. Mark the new stores, so that a job refuses any that a failure leaves without its checkpoint.
  const stores: ObjectStore[] = [];
  for (const partition of before.starts.keys()) {
    const { store, leavePointers } = await to.stores.findToWrite(partition, signal);
    await leavePointers();
    await expectState(store, signal);
    stores.push(store);
  }

  // 3. Copy and upload. That can take long, so check again afterwards.
  const handles = await fill(settings, before, stores);
  const after = await survey(settings, connection);
  const idsOf = ({ sources, starts }: Survey): string =>
    [starts.length, ...sources.map(({ checkpoint }) => checkpoint.id)].join();
  if (idsOf(after) !== idsOf(before))
    throw new KeyGroupsError(
      'BUSY',
      'The job ran, or a topic grew, during the copy; stop the job and try again',
    );

  // 4. Commit. From here on it is too late to abort.
  for (const [partition, store] of stores.entries())
    await commitFirst(store, [handles[partition]!], before.sources[0]!.retain, undefined);
}

/** Output cannot move with its key, because Kafka keeps what was sent by partition. */
async function assertAllSent({ store, checkpoint }: Source, signal: AbortSignal | undefined): Promise<void> {
  if (!checkpoint.handles.some(({ states }) => states.some(({ name }) => name === OUTBOX_STATE))) return;
  const { start, end } = await withScratchBackend({ store, from: checkpoint, signal }, async (backend) =>
    outboxSpan(backend),
  );
  if (start < end)
    throw inexact(`${store.location} has output that may not be sent; run the job, and stop it cleanly`);
}

function fill(
  settings: Settings,
  { sources, starts }: Survey,
  stores: ObjectStore[],
): Promise<HandleRecord[]> {
  const { group, signal } = settings;
  const { keyGroups, handles } = sources[0]!.checkpoint;
  const memoryBytes = Math.max(MIN_PARTITION_MEMORY_BYTES, Math.floor(FILL_MEMORY_BYTES / stores.length));
  const each = { from: null, keyGroups, shards: handles[0]!.cells, memoryBytes, signal };
  // A timer that moves must not fire sooner than it would have in its old partition.
  const streamTime = Math.min(...sources.map((source) => source.streamTime));
  return withScratchBackends(
    stores.map((store) => ({ ...each, store })),
    async (backends) => {
      const writers = backends.map((backend) => new RowWriter(backend));
      for (const partition of sources.keys()) await moveRowsOf(settings, sources, partition, writers);
      const uploaded: HandleRecord[] = [];
      for (const [partition, writer] of writers.entries()) {
        const place = { group, partition, partitionCount: writers.length };
        const source = sourceRecord(place, { positions: starts[partition]!, streamTime });
        uploaded.push(await uploadRows(writer, { checkpointId: IDS_PER_EPOCH + 1, ...source, signal }));
      }
      return uploaded;
    },
  );
}

async function moveRowsOf(
  { messageKeyOf, partitionOf, signal }: Settings,
  sources: readonly Source[],
  partition: number,
  writers: readonly RowWriter[],
): Promise<void> {
  const { store, checkpoint } = sources[partition]!;
  for (const whole of checkpoint.handles) {
    const handle = { ...whole, states: whole.states.filter(({ name }) => name !== OUTBOX_STATE) };
    for (const writer of writers) writer.inherit(handle);
    await moveRows({ store, checkpoint, handle, signal }, ({ key }, { name }) => {
      const messageKey = messageKeyOf(key, name);
      if (!messageKey) return undefined;
      // A rule that does not explain where a key is now cannot be trusted with where it goes.
      const expected = partitionOf(messageKey, sources.length);
      if (expected === partition) return writers[partitionOf(messageKey, writers.length)];
      throw inexact(
        `The state ${describe(name)} of partition ${partition} has the key ${describe(key)}, whose messages would have gone to partition ${expected}; check partitioner, or pass messageKeyOf if state is not keyed by the message's key`,
      );
    });
  }
}
