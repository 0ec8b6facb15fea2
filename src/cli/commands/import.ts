import { type Command, InvalidArgumentError } from 'commander';
import { importRows } from '../../admin/import.js';
import { invalid } from '../../base/errors.js';
import { resolveStore } from '../../store/location.js';
import { type Context, defineCommand, keyGroupCount } from '../define.js';
import { count, formatBytes } from '../format.js';
import { readInput } from '../input.js';
import { LineParser } from '../parse-entry.js';
import { findPartitions } from '../partitions.js';
import { readLines } from '../read-lines.js';
import { parseJson } from '../untag-json.js';

interface Options {
  json?: boolean;
  keyGroups?: number;
  operator?: string;
  offset?: Map<string, string>;
}

export function addImport(program: Command, context: Context): void {
  defineCommand(program, 'import', {
    summary: 'make a new store from JSON Lines',
    description:
      'Read lines of {"state","key","value"}, as export prints them, into the first checkpoint of a new ' +
      'store. If a line is bad, name it and commit nothing. The state is built in TMPDIR.',
    examples: [
      'import ./checkpoints state.jsonl',
      'import s3://bucket/jobs/clicks - --key-groups 512 --offset events/0=1200',
    ],
    makesStore: true,
  })
    .argument('<file>', 'JSON Lines in UTF-8, or - for stdin')
    .option('--key-groups <n>', "the job's number of key groups (default: 128)", keyGroupCount)
    .option('--operator <name>', 'the operator that gets the state (default: "default")')
    .option(
      '--offset <source=position>',
      'where the job goes on reading; repeat it for each source',
      addOffset,
    )
    .action((location: string, file: string, options: Options) =>
      importFile(location, file, options, context),
    );
}

function addOffset(text: string, offsets = new Map<string, string>()): Map<string, string> {
  const [, source, position] = /^([^=]+)=(.+)$/s.exec(text) ?? [];
  if (!source || !position) throw new InvalidArgumentError('Give SOURCE=POSITION, such as events/0=1200.');
  if (offsets.has(source)) throw new InvalidArgumentError('Give each source once.');
  return offsets.set(source, position);
}

async function importFile(location: string, file: string, options: Options, context: Context): Promise<void> {
  const { terminal, signal } = context;
  const { keyGroups, operator, offset = [] } = options;
  const store = resolveStore(location);
  if ((await findPartitions(store, signal)).length > 0)
    throw invalid(`${store.location} holds the partitions of a Kafka job; choose a new location`);
  const source = file === '-' ? 'stdin' : file;
  const parser = new LineParser();
  let lines = 0;
  const settings = { store, keyGroups, operator, offsets: Object.fromEntries(offset), signal };
  const { id, bytes } = await importRows(settings, async (writer) => {
    await readLines(readInput(file, 'Importing', context), source, (text) => {
      const { state, rows } = parser.parse(parseJson(text));
      for (const row of rows) writer.put(state, row);
      lines++;
    });
    if (lines === 0) throw invalid(`Nothing was imported, because ${source} is empty; check what wrote it`);
  });
  if (parser.partitions.size > 1)
    terminal.note(
      `Lines of ${parser.partitions.size} partitions went into one store; a key that was in several is merged`,
    );
  if (options.json) return terminal.json({ checkpointId: id, to: store.location, lines, bytes });
  await terminal.lines([
    `Imported ${count(lines, 'line')} as checkpoint ${id}, ${formatBytes(bytes)}, to ${store.location}.`,
  ]);
}
