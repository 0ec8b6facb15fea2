import { type Command, Option } from 'commander';
import { describe } from '../../base/errors.js';
import { keyGroupOf } from '../../key-groups/hash.js';
import { intersect } from '../../key-groups/range.js';
import type { Progress } from '../../restore/types.js';
import {
  addReadOptions,
  checkReadable,
  chooseHandles,
  type ReadOptions,
  statesIn,
} from '../choose-states.js';
import { type Context, defineCommand } from '../define.js';
import { entriesOf, printEntries } from '../entries.js';
import { EXIT } from '../exit-codes.js';
import { locateSnapshot } from '../locate.js';
import { KEY_TYPES, type KeyType, parseKey } from '../parse-key.js';
import { withScratchBackend } from '../../admin/scratch-backend.js';
import { taggedJson } from '../tagged-json.js';

interface Options extends ReadOptions {
  json?: boolean;
  keyType: KeyType;
}

export function addGet(program: Command, context: Context): void {
  const command = defineCommand(program, 'get', {
    summary: 'print what a state holds for one key',
    description:
      "Print a key's value, map, list or timers as JSON, downloading only the shard that holds it. With " +
      `--json, print the lines that export would. If the key has nothing, exit with ${EXIT.noValue}.`,
    examples: [
      'get ./checkpoints clicks ada',
      'get s3://bucket/jobs/shop orders 42 --key-type number --operator join',
      'get ./checkpoints sketches ada --raw',
    ],
  })
    .argument('<state>', 'the name of the state')
    .argument('<key>', 'the key')
    .addOption(
      new Option('--key-type <type>', 'how to read the key; bytes are base64, json is as export prints it')
        .choices(KEY_TYPES)
        .default('string'),
    );
  addReadOptions(command).action((location: string, name: string, key: string, options: Options) =>
    get(location, name, key, options, context),
  );
}

async function get(
  location: string,
  name: string,
  keyText: string,
  options: Options,
  { terminal, signal }: Context,
): Promise<void> {
  const key = parseKey(keyText, options.keyType);
  const { store, checkpoint } = await locateSnapshot(location, options.checkpoint, signal);
  const start = keyGroupOf(key, checkpoint.keyGroups);
  const range = { start, end: start + 1 };
  const handle = chooseHandles(checkpoint, [name], options).find((handle) => intersect(handle.range, range));
  if (handle) {
    const state = statesIn(handle, [name])[0]!;
    checkReadable([state], options, terminal);
    const onProgress = ({ phase, done, total }: Progress): void => {
      if (phase === 'fetch') terminal.progress('Fetching', done, total);
    };
    const lines = await withScratchBackend(
      {
        store,
        from: checkpoint,
        operator: handle.operator,
        range,
        signal,
        onProgress,
      },
      (backend) => {
        terminal.clearProgress();
        const entries = entriesOf(backend, state, options, key);
        return printEntries(terminal, name, entries, options.json ? 'record' : 'value');
      },
    );
    if (lines > 0) return;
  }
  process.exitCode = EXIT.noValue;
  const remedy =
    options.keyType === 'string'
      ? 'if the key is not a string, pass --key-type'
      : 'check the key and its type';
  terminal.note(
    `State ${describe(name)} has nothing for the key ${taggedJson(key)} in checkpoint ${checkpoint.id}; ${remedy}`,
  );
}
