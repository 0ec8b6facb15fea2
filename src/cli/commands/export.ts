import type { Command } from 'commander';
import { piecesOf, type Source, withRange } from '../../admin/source.js';
import type { Backend } from '../../backend/types.js';
import { hasCode, KeyGroupsError } from '../../base/errors.js';
import { filesOf, isLight, storedBytesOf } from '../../format/handle.js';
import type { Progress } from '../../shards/report.js';
import {
  addReadOptions,
  checkReadable,
  chooseHandles,
  type ReadOptions,
  statesAcross,
} from '../choose-states.js';
import { append, type Context, defineCommand } from '../define.js';
import { entriesOf, printEntries } from '../entries.js';
import { EXIT } from '../exit-codes.js';
import { assertReadable, locate, locateSources } from '../locate.js';

interface Options extends ReadOptions {
  state?: string[];
}

export function addExport(program: Command, context: Context): void {
  const command = defineCommand(program, 'export', {
    summary: 'print state as JSON Lines',
    description:
      'Print an operator\'s state as lines of {"state","key","value"}, with or without --json, and with the ' +
      'kinds and deadlines that import needs. What JSON lacks is tagged, as in {"$bigint":"1"}. ' +
      'One shard at a time is downloaded, into TMPDIR.',
    examples: [
      'export ./checkpoints > state.jsonl',
      'export s3://bucket/jobs/clicks --state clicks | head',
      'export ./checkpoints --state sessions --now now',
    ],
  }).option('--state <name>', 'only this state; repeat it for several', append);
  addReadOptions(command).action((location: string, options: Options) =>
    exportStates(location, options, context),
  );
}

async function exportStates(location: string, options: Options, context: Context): Promise<void> {
  const { terminal, signal } = context;
  const { state: names = [] } = options;
  const { places, lacking } = await locate(location, options, context);
  if (lacking.length > 0) terminal.fail(EXIT.damaged);
  const sources = await locateSources(places, options, signal);
  sources.forEach(assertReadable);
  const handles = chooseHandles(
    sources.map(({ checkpoint }) => checkpoint),
    names,
    options,
  );
  checkReadable(statesAcross(handles, names), options, terminal);

  // A light checkpoint lists no files, so with one the total is not known.
  const totalBytes = handles.some(isLight)
    ? undefined
    : storedBytesOf(filesOf(handles.flatMap(({ shards }) => shards)));
  let doneBytes = 0;
  for (const source of sources) {
    const own = source.checkpoint.handles.filter((handle) => handles.includes(handle));
    const states = statesAcross(own, names);
    const print = async (backend: Backend): Promise<void> => {
      for (const state of states) {
        const origin = { state: state.name, partition: source.partition };
        await printEntries(terminal, origin, entriesOf(backend, state, options), 'record');
      }
      doneBytes += backend.restored.bytesDownloaded;
    };
    const onProgress = ({ phase, done }: Progress): void => {
      if (phase === 'fetch') terminal.progress('Exporting', doneBytes + done, totalBytes);
    };
    for (const handle of own) {
      for (const range of piecesOf(handle))
        await unlessExpired(source, withRange(source, handle, range, { onProgress }, print));
    }
  }
}

async function unlessExpired({ store, checkpoint }: Source, reading: Promise<void>): Promise<void> {
  try {
    await reading;
  } catch (cause) {
    if (!hasCode(cause, 'NOT_FOUND')) throw cause;
    throw new KeyGroupsError(
      'NOT_FOUND',
      `Checkpoint ${checkpoint.id} left ${store.location} during the export, so the output is incomplete; ` +
        'make a savepoint with `keygroups copy` and export that',
      { cause },
    );
  }
}
