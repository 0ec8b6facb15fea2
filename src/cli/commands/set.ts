import type { Command } from 'commander';
import { replaceKey } from '../../admin/amend.js';
import type { Row } from '../../state/stored-rows.js';
import { describe, invalid } from '../../base/errors.js';
import { NEVER } from '../../format/rows.js';
import { changelogOption, type CommandText, type Context, defineCommand, parseTime } from '../define.js';
import { assertChangeable, assertForced, forceOption, noteUnlogged } from '../report.js';
import { EXIT, type Terminal } from '../terminal.js';
import {
  addKeyArguments,
  beginSearch,
  findHolder,
  type KeyOptions,
  type KeySearch,
  reportNothing,
  sourceForNewKey,
} from '../find-key.js';
import type { PlacedCheckpoint } from '../locate.js';
import { rowsOf } from './import.js';
import { taggedJson, parseJson } from '../tagged-json.js';

interface Options extends KeyOptions {
  force?: boolean;
  raw?: boolean;
  expiresAt?: number;
}

const COMMITS = 'It commits a new checkpoint with the same offsets, which fences any running job.';

function defineKeyChange(program: Command, name: string, text: CommandText): Command {
  return addKeyArguments(defineCommand(program, name, text))
    .addOption(forceOption())
    .option('--operator <name>', 'the operator (default: the only one that has the state)')
    .addOption(changelogOption());
}

export function addSet(program: Command, context: Context): void {
  defineKeyChange(program, 'set', {
    summary: "replace one key's value in a stopped job",
    description: `Replace a key's value, or its whole map, list or timers. ${COMMITS}`,
    examples: [
      'set ./checkpoints clicks ada 3 --force',
      'set ./checkpoints carts 42 [] --key-type number --force',
      'set ./checkpoints tokens ada true --expires-at 2030-01-31T12:00:00Z --force',
    ],
  })
    .argument('<json>', 'the value, as get prints it; for timers, an array of times')
    .option('--raw', 'the values are bytes, as get --raw prints them')
    .option(
      '--expires-at <time>',
      'milliseconds on the job\'s clock, an ISO time or "never" (default: the key\'s latest deadline)',
      (text) => (text === 'never' ? NEVER : parseTime(text)),
    )
    .action(async (location: string, name: string, key: string, json: string, options: Options) => {
      const value = parseJson(json);
      const search = await beginChange('set', [location, name, key], options, context);
      await set(search, value, options, context.terminal);
    });
}

export function addDelete(program: Command, context: Context): void {
  defineKeyChange(program, 'delete', {
    summary: 'delete what a state holds for one key in a stopped job',
    description:
      `Delete a key's value, map, list or timers. ${COMMITS} ` +
      `If the key has nothing, change nothing and exit with ${EXIT.noValue}.`,
    examples: [
      'delete ./checkpoints clicks ada --force',
      'delete s3://bucket/jobs/shop orders 42 --key-type number --force',
    ],
  }).action(async (location: string, name: string, key: string, options: Options) => {
    const search = await beginChange('delete', [location, name, key], options, context);
    const holder = await findHolder(search);
    if (!holder) return reportNothing(context.terminal, search, options);
    await commit('Deleted', holder.source, search, [], options, context.terminal);
  });
}

async function beginChange(
  command: string,
  args: readonly [string, string, string],
  options: Options,
  context: Context,
): Promise<KeySearch> {
  const search = await beginSearch(args, options, context);
  assertForced(command, args[0], options);
  search.sources.forEach(assertChangeable);
  return search;
}

async function set(search: KeySearch, value: unknown, options: Options, terminal: Terminal): Promise<void> {
  const { state, key } = search.address;
  const { raw = false, expiresAt } = options;
  if (state.customCodec && !raw)
    throw invalid(
      `State ${describe(state.name)} has a custom codec; pass --raw, and give {"$bytes":"…"} in base64`,
    );
  const rows = Array.from(rowsOf(state, key, value, raw, expiresAt), (row) => ({
    ...row,
    payload: Buffer.from(row.payload),
  }));
  const holder = await findHolder(search);
  const deadline = expiresAt ?? holder?.deadline ?? NEVER;
  const source = holder?.source ?? (await sourceForNewKey(search));
  await commit(
    'Set',
    source,
    search,
    rows.map((row) => ({ ...row, deadline })),
    options,
    terminal,
  );
  if (!state.expiring || expiresAt !== undefined) return;
  const fate = deadline === NEVER ? 'never expires' : `still expires at ${deadline} on the job's clock`;
  terminal.note(`The key ${fate}; --expires-at changes that`);
}

async function commit(
  done: string,
  source: PlacedCheckpoint,
  { address }: KeySearch,
  rows: readonly Row[],
  options: Options,
  terminal: Terminal,
): Promise<void> {
  const { partition, store } = source;
  const checkpoint = await replaceKey(source, address, rows);
  const what = `the key ${taggedJson(address.key)} of state ${describe(address.state.name)}`;
  await (options.json
    ? terminal.json({ checkpointId: checkpoint.id, store: store.location, partition })
    : terminal.lines([`${done} ${what}, as checkpoint ${checkpoint.id} of ${store.location}.`]));
  noteUnlogged(terminal, source, checkpoint);
}
