// `copy`, which makes a savepoint, and `verify` and `recover`, which find damage and copy what is intact.
import { copyStored } from '../../admin/copy.js';
import { assertNewStore } from '../../admin/new-store.js';
import * as admin from '../../admin/verify.js';
import { copyPointer, expectState } from '../../kafka/stored-job.js';
import { resolveStore } from '../../store/location.js';
import { assertWhole, sourceAt, sourcesOf } from '../choose.js';
import {
  type Call,
  CHANGELOG,
  checkpointOption,
  type Definition,
  keyGroupCount,
  option,
} from '../command.js';
import { partitionFolders, storeUnder } from '../locate.js';
import { count, EXIT, formatBytes, indent, table } from '../terminal.js';

export const copy: Definition = {
  summary: 'copy a checkpoint to a new store, optionally with other key groups',
  description:
    'Copy one checkpoint to an empty location, checking every byte. The copy is a store of its own, on ' +
    'which a job can be opened. With --key-groups, or for a light checkpoint, the state is rebuilt in TMPDIR.',
  examples: [
    'copy ./checkpoints ./savepoints/before-upgrade',
    'copy s3://bucket/jobs/clicks ./clicks --checkpoint 1000000007',
    'copy ./checkpoints ./wider --key-groups 1024',
  ],
  store: 'whole',
  arguments: { '<to>': 'an empty location' },
  options: [
    checkpointOption(),
    CHANGELOG,
    option('--key-groups <n>', "the copy's number of key groups (default: the same)", keyGroupCount),
  ],
  async run(call, to) {
    for (const source of await sourcesOf(call, { quiet: true })) assertWhole(source, call.options);
    await prepareCopies(call, to);
  },
  async each(place, call, root) {
    const to = storeUnder(root, place);
    const source = await sourceAt(place, call);
    const { checkpoint, retain } = source;
    const onBytes = call.terminal.progress('Copying', checkpoint.bytes);
    const { id, bytes, keyGroups } = await copyStored(
      { ...source, onBytes },
      to,
      retain,
      call.options.keyGroups,
    );
    const change = keyGroups === checkpoint.keyGroups ? '' : `, with ${count(keyGroups, 'key group')}`;
    return {
      json: { checkpointId: id, to: to.location, bytes },
      lines: [`Copied checkpoint ${id}, ${formatBytes(bytes)}, to ${to.location}${change}.`],
    };
  },
};

/** A Kafka job's copy is laid out as the job is. */
async function prepareCopies({ location, places, signal }: Call, root: string): Promise<void> {
  if (places[0]!.partition === undefined) return;
  const targets = places.map((place) => storeUnder(root, place));
  for (const target of [resolveStore(root), ...targets]) await assertNewStore(target, signal, ['heads']);
  // Without this mark, a job would take a partition that a failure has left out for a new one.
  for (const target of targets) await expectState(target, signal);
  for (const folder of await partitionFolders(resolveStore(location), signal)) {
    if (places.some(({ partition }) => partition === folder.partition))
      await copyPointer(folder.store, storeUnder(root, folder), signal);
  }
}

export const verify: Definition = {
  summary: 'read and check every object that the checkpoints need',
  description:
    'Read the head, the retained checkpoints and every object that they need, and check sizes and ' +
    `checksums. If any is bad, name it and the checkpoints it affects, and exit with ${EXIT.damaged}.`,
  examples: ['verify s3://bucket/jobs/clicks', 'verify ./checkpoints --checkpoint 1000000007 --json'],
  store: 'whole',
  options: [checkpointOption('all'), CHANGELOG],
  async each({ store }, { options, terminal, signal, changelogsOf }) {
    const progress = terminal.progress.bind(terminal);
    const json = await admin.verify(store, options.checkpoint, { signal, changelogsOf, progress });
    const { ok, checkpoints, objects, bytes, damage } = json;
    if (ok && checkpoints.length === 0)
      return { json, lines: ['The head is intact, and there is no checkpoint yet.'] };
    const lines = [
      ...table([['CHECKPOINT', 'STATUS'], ...checkpoints.map(renderStatus)]),
      '',
      ...damage.map(describeDamage),
      `Checked ${count(objects, 'data object')}, ${formatBytes(bytes)}${ok ? ': all is well' : ''}.`,
    ];
    if (ok) return { json, lines };
    terminal.fail(EXIT.damaged);
    const remedy = checkpoints.some(({ status }) => status === 'intact')
      ? '`keygroups recover` copies the intact checkpoints to a new location'
      : 'put them back from a backup, or use another checkpoint or a savepoint';
    return { json, lines, note: `${store.location} has ${count(damage.length, 'bad object')}; ${remedy}` };
  },
};

function renderStatus({ id, status, snapshotId, replayed }: admin.CheckpointStatus): string[] {
  const light = replayed
    ? ', and light: it restores from its changelog'
    : ', but light: its changelog is not checked';
  const commits = replayed ? ', and so are the commits after it' : '';
  return [String(id), status + (snapshotId === undefined ? commits : light)];
}

export const recover: Definition = {
  summary: 'copy the intact checkpoints of a damaged store to a new one',
  description:
    'Find the checkpoints of a store without using its head, check them, and copy the intact ones to an ' +
    'empty location. The damaged store is only read. Then point the job at the new one.',
  examples: [
    'recover s3://bucket/jobs/clicks s3://bucket/jobs/clicks-2',
    'recover ./checkpoints ./recovered --checkpoint 1000000006',
  ],
  store: 'whole',
  arguments: { '<to>': 'an empty location' },
  options: [checkpointOption('all that are intact')],
  run: prepareCopies,
  async each(place, { options, terminal, signal }, root) {
    const to = storeUnder(root, place);
    const progress = terminal.progress.bind(terminal);
    const recovery = await admin.recover(place.store, to, options.checkpoint, { signal, progress });
    const { recovered, leftOut, damage, retain, bytes } = recovery;
    const lines = [
      `Recovered ${count(recovered.length, 'checkpoint')}, ${formatBytes(bytes)}, to ${to.location}: ${recovered.join(', ')}.`,
      ...(leftOut.length > 0
        ? [`Left out ${leftOut.join(', ')}, because:`, ...indent(damage.map(describeDamage))]
        : []),
      `Point the job at the new store, whose retain is ${retain}.`,
    ];
    const note =
      `The job may never have been told that checkpoint ${recovered.at(-1)} was committed; ` +
      'if that matters to its output, recover an earlier one with --checkpoint';
    return { json: { to: to.location, ...recovery }, lines, note };
  },
};

function describeDamage({ object, fault, checkpoints }: admin.Damage): string {
  return `${object} ${fault}; it affects ${checkpoints.join(', ') || 'no checkpoint'}`;
}
