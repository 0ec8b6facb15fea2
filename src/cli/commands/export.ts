import type { Command } from 'commander';
import { filesOf, storedBytesOf } from '../../checkpoint/handle.js';
import { hasCode, KeyGroupsError } from '../../base/errors.js';
import type { Progress } from '../../restore/types.js';
import {
  addReadOptions,
  checkReadable,
  chooseHandles,
  type ReadOptions,
  statesAcross,
} from '../choose-states.js';
import { type Context, defineCommand } from '../define.js';
import { entriesOf, printEntries } from '../entries.js';
import { locateSnapshot } from '../locate.js';
import { withScratchBackend } from '../../admin/scratch-backend.js';

interface Options extends ReadOptions {
  state?: string[];
}

export function addExport(program: Command, context: Context): void {
  const command = defineCommand(program, 'export', {
    summary: 'print state as JSON Lines',
    description:
      'Print an operator\'s state as lines of {"state","key","value"}, with or without --json, and with the kinds and ' +
      'deadlines that import needs. What JSON ' +
      'lacks is tagged, as in {"$bigint":"1"}. One shard at a time is downloaded, into TMPDIR.',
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

function append(name: string, names: string[] | undefined): string[] {
  return [...(names ?? []), name];
}

async function exportStates(
  location: string,
  options: Options,
  { terminal, signal }: Context,
): Promise<void> {
  const { state: names = [] } = options;
  const { store, checkpoint } = await locateSnapshot(location, options.checkpoint, signal);
  const handles = chooseHandles(checkpoint, names, options);
  const states = statesAcross(handles, names);
  checkReadable(states, options, terminal);

  const totalBytes = storedBytesOf(filesOf(handles.flatMap((handle) => handle.shards)));
  let doneBytes = 0;
  const onProgress = ({ phase, done }: Progress): void => {
    if (phase === 'fetch') terminal.progress('Exporting', doneBytes + done, totalBytes);
  };
  const source = { store, from: checkpoint, signal, onProgress };
  try {
    for (const handle of handles) {
      for (const shard of handle.shards) {
        await withScratchBackend(
          { ...source, operator: handle.operator, range: shard.range },
          async (backend) => {
            for (const state of states) {
              await printEntries(terminal, state.name, entriesOf(backend, state, options), 'record');
            }
          },
        );
        doneBytes += storedBytesOf(filesOf([shard]));
      }
    }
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
