import type { Command } from 'commander';
import { withKey } from '../../admin/one-key.js';
import { addReadOptions, checkReadable, type ReadOptions } from '../choose-states.js';
import { type Context, defineCommand } from '../define.js';
import { entriesOf, printEntries } from '../entries.js';
import { EXIT } from '../exit-codes.js';
import {
  addKeyArguments,
  beginSearch,
  findHolder,
  type KeyOptions,
  type KeySearch,
  likelySource,
  reportNothing,
} from '../find-key.js';
import { assertReadable, type PlacedSource } from '../locate.js';
import type { Terminal } from '../terminal.js';

type Options = ReadOptions & KeyOptions;

export function addGet(program: Command, context: Context): void {
  const command = defineCommand(program, 'get', {
    summary: 'print what a state holds for one key',
    description:
      "Print a key's value, map, list or timers as JSON, downloading only the blocks that hold it. With " +
      `--json, print the lines that export would. If the key has nothing, exit with ${EXIT.noValue}.`,
    examples: [
      'get ./checkpoints clicks ada',
      'get s3://bucket/jobs/shop orders 42 --key-type number --operator join',
      'get ./checkpoints sketches ada --raw',
    ],
  });
  addReadOptions(addKeyArguments(command)).action(
    async (location: string, name: string, key: string, options: Options) =>
      get(await beginSearch([location, name, key], options, context), options, context.terminal),
  );
}

async function get(search: KeySearch, options: Options, terminal: Terminal): Promise<void> {
  const { address, sources } = search;
  const { state, key } = address;
  const print = async (source: PlacedSource): Promise<boolean> => {
    const { partition } = source;
    const form = options.json ? 'record' : 'value';
    const lines = await withKey(source, address, (backend) =>
      printEntries(terminal, { state: state.name, partition }, entriesOf(backend, state, options, key), form),
    );
    if (lines && sources.length > 1)
      terminal.note(`From partition ${partition}; --partition chooses another`);
    return Boolean(lines);
  };

  // Most jobs key their state as their messages are keyed, so one partition is usually enough.
  const likely = likelySource(search);
  if (likely) assertReadable(likely);
  checkReadable([state], options, terminal);
  if (likely && (await print(likely))) return;
  const holder = await findHolder({ address, sources: sources.filter((source) => source !== likely) });
  if (!holder || !(await print(holder.source))) reportNothing(terminal, search, options);
}
