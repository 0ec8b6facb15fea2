// `get`, `set` and `delete`: which state and key are meant, which partition has them, and what is done there.
import { replaceKeys } from '../../admin/amend.js';
import { withHandle } from '../../admin/stored-rows.js';
import type { Backend } from '../../backend/types.js';
import { describe, invalid } from '../../base/errors.js';
import type { StoredState } from '../../format/handle.js';
import { checkKey, hasKey, type Key, keyGroupOf } from '../../format/key-groups.js';
import { NEVER } from '../../format/rows.js';
import { checkPartitioner } from '../../kafka/partitioners.js';
import { learnedPartitioner, storedSource } from '../../kafka/stored-job.js';
import { Catalog } from '../../state/catalog.js';
import type { Row } from '../../state/stored-rows.js';
import { assertForced, assertWhole, chooseAcross, type Source, sourcesOf, unloggedNote } from '../choose.js';
import { type Call, CHANGE_OPTIONS, type Definition, option, parseTime, READ_OPTIONS } from '../command.js';
import { fromBase64, parseJson, taggedJson, untagged } from '../tagged-json.js';
import { EXIT } from '../terminal.js';
import { checkReadable, textOf } from './export.js';
import { rowsOf } from './import.js';

/** How many of a partition's keys are tried, to see whether a partitioner explains them. */
const SAMPLE_KEYS = 100;
const COMMITS = 'It commits a new checkpoint with the same offsets, which fences any running job.';
const ARGUMENTS = { '<state>': 'the name of the state', '<key>': 'the key' };
const KEY_TYPE = option(
  '--key-type <type>',
  'how to read the key; bytes are base64, json is as export prints it',
)
  .choices(['string', 'number', 'bigint', 'bytes', 'json'])
  .default('string');

/** A call, with what it is about and the checkpoints in which that may be. */
interface Search extends Call {
  readonly operator: string;
  readonly state: StoredState;
  readonly key: Key;
  readonly sources: readonly Source[];
}

export const get: Definition = {
  summary: 'print what a state holds for one key',
  description:
    "Print a key's value, map, list or timers as JSON, downloading only the blocks that hold it. With " +
    `--json, print the lines that export would. If the key has nothing, exit with ${EXIT.noValue}.`,
  examples: [
    'get ./checkpoints clicks ada',
    'get s3://bucket/jobs/shop orders 42 --key-type number --operator join',
    'get ./checkpoints sketches ada --raw',
  ],
  arguments: ARGUMENTS,
  options: [KEY_TYPE, ...READ_OPTIONS],
  async run(call, name, keyText) {
    const search = await beginSearch(call, name, keyText);
    const { options, terminal, state, key, sources } = search;
    const print = async (source: Source): Promise<boolean | undefined> => {
      const form = { partition: source.partition, only: key, justValues: !options.json };
      const hasAny = await withKey(source, search, (backend) =>
        terminal.write(textOf(backend, state, options, form)),
      );
      if (hasAny && sources.length > 1)
        terminal.note(`From partition ${source.partition}; --partition chooses another`);
      return hasAny;
    };
    // Most jobs key their state as their messages are keyed, so one partition is usually enough.
    const likely = likelySource(search);
    if (likely) assertWhole(likely, options);
    checkReadable([state], call);
    if (likely && (await print(likely))) return;
    const holder = await findHolder({ ...search, sources: sources.filter((source) => source !== likely) });
    if (!holder || !(await print(holder.source))) reportNothing(search);
  },
};

export const set: Definition = {
  summary: "replace one key's value in a stopped job",
  description: `Replace a key's value, or its whole map, list or timers. ${COMMITS}`,
  examples: [
    'set ./checkpoints clicks ada 3 --force',
    'set ./checkpoints carts 42 [] --key-type number --force',
    'set ./checkpoints tokens ada true --expires-at 2030-01-31T12:00:00Z --force',
  ],
  arguments: { ...ARGUMENTS, '<json>': 'the value, as get prints it; for timers, an array of times' },
  options: [
    KEY_TYPE,
    ...CHANGE_OPTIONS,
    option('--raw', 'the values are bytes, as get --raw prints them'),
    option(
      '--expires-at <time>',
      'milliseconds on the job\'s clock, an ISO time or "never" (default: the key\'s latest deadline)',
      (text) => (text === 'never' ? NEVER : parseTime(text)),
    ),
  ],
  async run(call, name, keyText, json) {
    const value = parseJson(json);
    const search = await beginSearch(call, name, keyText);
    assertForced(call);
    const { state, key } = search;
    const { raw = false, expiresAt } = call.options;
    if (state.customCodec && !raw)
      throw invalid(
        `State ${describe(name)} has a custom codec; pass --raw, and give {"$bytes":"…"} in base64`,
      );
    const holder = await findHolder(search);
    const deadline = expiresAt ?? holder?.deadline ?? NEVER;
    const given = rowsOf(state, key, value, raw, expiresAt);
    const rows = Array.from(given, (row) => ({ ...row, payload: Buffer.from(row.payload), deadline }));
    await commit('Set', holder?.source ?? (await sourceForNewKey(search)), search, rows);
    if (!state.expiring || expiresAt !== undefined) return;
    const fate = deadline === NEVER ? 'never expires' : `still expires at ${deadline} on the job's clock`;
    call.terminal.note(`The key ${fate}; --expires-at changes that`);
  },
};

export const deleteKey: Definition = {
  summary: 'delete what a state holds for one key in a stopped job',
  description:
    `Delete a key's value, map, list or timers. ${COMMITS} ` +
    `If the key has nothing, change nothing and exit with ${EXIT.noValue}.`,
  examples: [
    'delete ./checkpoints clicks ada --force',
    'delete s3://bucket/jobs/shop orders 42 --key-type number --force',
  ],
  arguments: ARGUMENTS,
  options: [KEY_TYPE, ...CHANGE_OPTIONS],
  async run(call, name, keyText) {
    const search = await beginSearch(call, name, keyText);
    assertForced(call);
    const holder = await findHolder(search);
    return holder ? commit('Deleted', holder.source, search, []) : reportNothing(search);
  },
};

async function beginSearch(call: Call, name: string, keyText: string): Promise<Search> {
  const key = parseKey(keyText, call.options.keyType);
  checkKey(key);
  const sources = await sourcesOf(call);
  const handles = chooseAcross(sources, [name], call.options);
  return { ...call, sources, operator: handles[0]!.operator, state: new Catalog(handles).get(name)!, key };
}

function parseKey(text: string, type: Call['options']['keyType']): unknown {
  if (type === 'json') return untagged(parseJson(text));
  if (type === 'string') return text;
  if (type === 'bytes') {
    const bytes = fromBase64(text);
    if (bytes) return new Uint8Array(bytes);
    throw invalid(`The key ${describe(text)} is not base64; give bytes as \`keygroups export\` prints them`);
  }
  if (/^-?\d+$/.test(text)) return type === 'number' ? Number(text) : BigInt(text);
  throw invalid(`The key ${describe(text)} is not an integer; give its digits, or another --key-type`);
}

/** Gives `use` a backend with the key's rows, for which blocks are fetched and not a whole shard. */
async function withKey<T>(
  source: Source,
  { operator, state, key }: Search,
  use: (backend: Backend) => T | Promise<T>,
): Promise<T | undefined> {
  const { handles, keyGroups } = source.checkpoint;
  const handle = handles.find((one) => one.operator === operator && hasKey(one.ranges, key, keyGroups));
  if (!handle?.states.some(({ name }) => name === state.name)) return undefined;
  const start = keyGroupOf(key, keyGroups);
  return withHandle(source, handle, { range: { start, end: start + 1 }, lazy: true }, async (backend) => {
    await backend.storedRows(state.name, state.kind).load(key); // A read would wait too, but could not be interrupted.
    return use(backend);
  });
}

/**
 * The one source that has anything for the key, and the latest of its deadlines there. State need not be keyed as
 * messages are, so each is asked.
 */
async function findHolder(search: Search): Promise<{ source: Source; deadline: number } | undefined> {
  const { sources, state, key } = search;
  for (const source of sources) assertWhole(source, search.options);
  const deadlines = new Map<Source, number>();
  for (const source of sources) {
    await withKey(source, search, (backend) => {
      for (const { deadline } of backend.storedRows(state.name, state.kind).of(key))
        deadlines.set(source, Math.max(deadlines.get(source) ?? -Infinity, deadline));
    });
  }
  const holders = Array.from(deadlines, ([source, deadline]) => ({ source, deadline }));
  if (holders.length <= 1) return holders[0];
  const partitions = holders.map(({ source }) => source.partition).join(', ');
  throw invalid(`The key ${taggedJson(key)} is in partitions ${partitions}; choose one with --partition`);
}

/** Where the producers send messages with a key, by the partitioner that the job has learned. */
function likelySource({ sources, key }: Pick<Search, 'sources' | 'key'>): Source | undefined {
  if (sources.length === 1) return sources[0];
  const count = storedSource(sources[0]!.checkpoint)?.partitionCount;
  // A producer could have written a number in several ways.
  if (!count || typeof key === 'number' || typeof key === 'bigint') return undefined;
  const partitionOf = checkPartitioner(learnedPartitioner(sources.map(({ checkpoint }) => checkpoint)));
  const partition = partitionOf(Buffer.from(key), count);
  return sources.find((source) => source.partition === partition);
}

/** For a key that no partition has. The partitioner is only trusted if it explains the state's other keys. */
async function sourceForNewKey({ sources, state, key }: Search): Promise<Source> {
  if (sources.length === 1) return sources[0]!;
  const source = likelySource({ sources, key });
  const isExplained = (backend: Backend): boolean => {
    let tried = 0;
    for (const row of backend.storedRows(state.name, state.kind).all()) {
      if (likelySource({ sources, key: row.key }) !== source) return false;
      if (++tried === SAMPLE_KEYS) break;
    }
    return true;
  };
  // A consumer has one backend for each partition.
  if (source && (await withHandle(source, source.checkpoint.handles[0]!, { lazy: true }, isExplained)))
    return source;
  throw invalid(
    `No partition has the key ${taggedJson(key)}, and no known partitioner says where it belongs; choose one with --partition`,
  );
}

async function commit(done: string, source: Source, search: Search, rows: readonly Row[]): Promise<void> {
  const { state, key, terminal, options } = search;
  const checkpoint = await replaceKeys(source, search, [{ key, rows }]);
  const json = { checkpointId: checkpoint.id, store: source.store.location, partition: source.partition };
  const line = `${done} the key ${taggedJson(key)} of state ${describe(state.name)}, as checkpoint ${checkpoint.id} of ${json.store}.`;
  await terminal.print({ json, lines: [line], note: unloggedNote(source, checkpoint) }, options);
}

function reportNothing({ sources, state, key, options, terminal }: Search): void {
  const where = sources.length > 1 ? 'any partition' : `checkpoint ${sources[0]!.checkpoint.id}`;
  const remedy =
    options.keyType === 'string'
      ? 'if the key is not a string, pass --key-type'
      : 'check the key and its type';
  terminal.fail(EXIT.noValue);
  terminal.note(
    `State ${describe(state.name)} has nothing for the key ${taggedJson(key)} in ${where}; ${remedy}`,
  );
}
