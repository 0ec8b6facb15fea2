// What `get`, `set` and `delete` share: which state and key are meant, and which partition has them.
import { type Command, Option } from 'commander';
import { type KeyAddress, withKey } from '../admin/amend.js';
import { withRange } from '../admin/stored-rows.js';
import { describe, invalid } from '../base/errors.js';
import { type Key, checkKey } from '../format/key-groups.js';
import { checkPartitioner } from '../kafka/partitioners.js';
import { learnedPartitioner, storedSource } from '../kafka/stored-job.js';
import { chooseHandles, statesAcross } from './choose-states.js';
import type { Context, StoreOptions } from './define.js';
import { assertReadable, locate, locateCheckpoints, type PlacedCheckpoint } from './locate.js';
import { fromBase64, parseJson, taggedJson, untagged } from './tagged-json.js';
import { EXIT, type Terminal } from './terminal.js';

/** How many of a partition's keys are tried, to see whether a partitioner explains them. */
const SAMPLE_KEYS = 100;

export interface KeyOptions extends StoreOptions {
  keyType: KeyType;
  operator?: string;
}

export interface KeySearch {
  readonly address: KeyAddress;
  /** Where the key may be. */
  readonly sources: readonly PlacedCheckpoint[];
}

export interface Holder {
  readonly source: PlacedCheckpoint;
  /** The latest of the key's deadlines. */
  readonly deadline: number;
}

export function addKeyArguments(command: Command): Command {
  return command
    .argument('<state>', 'the name of the state')
    .argument('<key>', 'the key')
    .addOption(
      new Option('--key-type <type>', 'how to read the key; bytes are base64, json is as export prints it')
        .choices(KEY_TYPES)
        .default('string'),
    );
}

export async function beginSearch(
  [location, name, keyText]: readonly [string, string, string],
  options: KeyOptions,
  context: Context,
): Promise<KeySearch> {
  const key = parseKey(keyText, options.keyType);
  const { places } = await locate(location, options, context);
  const sources = await locateCheckpoints(places, options, context.signal);
  const handles = chooseHandles(
    sources.map(({ checkpoint }) => checkpoint),
    [name],
    options,
  );
  return {
    sources,
    address: { operator: handles[0]!.operator, state: statesAcross(handles, [name])[0]!, key },
  };
}

/** The one source that has anything for the key. State need not be keyed as messages are, so each is asked. */
export async function findHolder({ sources, address }: KeySearch): Promise<Holder | undefined> {
  sources.forEach(assertReadable);
  const holders: Holder[] = [];
  for (const source of sources) {
    await withKey(source, address, (backend) => {
      let deadline: number | undefined;
      for (const row of backend.storedRows(address.state.name, address.state.kind).of(address.key))
        deadline = Math.max(deadline ?? -Infinity, row.deadline);
      if (deadline !== undefined) holders.push({ source, deadline });
    });
  }
  if (holders.length <= 1) return holders[0];
  const partitions = holders.map(({ source }) => source.partition).join(', ');
  throw invalid(
    `The key ${taggedJson(address.key)} is in partitions ${partitions}; choose one with --partition`,
  );
}

/** Where the producers send messages with this key, by the partitioner that the job has learned. */
export function likelySource(search: KeySearch): PlacedCheckpoint | undefined {
  const { sources, address } = search;
  if (sources.length === 1) return sources[0];
  const partition = partitionerOf(search)(address.key);
  return sources.find((source) => source.partition === partition);
}

/** For a key that no partition has. The partitioner is only trusted if it explains the state's other keys. */
export async function sourceForNewKey(search: KeySearch): Promise<PlacedCheckpoint> {
  const source = likelySource(search);
  if (source && (search.sources.length === 1 || (await isPartitionedByKey(source, search)))) return source;
  throw invalid(
    `No partition has the key ${taggedJson(search.address.key)}, and no known partitioner says where it belongs; choose one with --partition`,
  );
}

function isPartitionedByKey(source: PlacedCheckpoint, search: KeySearch): Promise<boolean> {
  const handle = source.checkpoint.handles[0]!; // A consumer has one backend for each partition.
  const partitionOf = partitionerOf(search);
  return withRange(source, handle, handle.range, { lazy: true }, async (backend) => {
    let tried = 0;
    const { name, kind } = search.address.state;
    for (const { key } of backend.storedRows(name, kind).all()) {
      if (partitionOf(key) !== source.partition) return false;
      if (++tried === SAMPLE_KEYS) break;
    }
    return true;
  });
}

function partitionerOf({ sources }: KeySearch): (key: Key) => number | undefined {
  const checkpoints = sources.map(({ checkpoint }) => checkpoint);
  const count = storedSource(checkpoints[0]!)?.partitionCount;
  const partitionOf = checkPartitioner(learnedPartitioner(checkpoints));
  // A producer could have written a number in several ways.
  return (key) =>
    !count || typeof key === 'number' || typeof key === 'bigint'
      ? undefined
      : partitionOf(Buffer.from(key), count);
}

export function reportNothing(
  terminal: Terminal,
  { sources, address }: KeySearch,
  options: KeyOptions,
): void {
  const where = sources.length > 1 ? 'any partition' : `checkpoint ${sources[0]!.checkpoint.id}`;
  const remedy =
    options.keyType === 'string'
      ? 'if the key is not a string, pass --key-type'
      : 'check the key and its type';
  terminal.fail(EXIT.noValue);
  terminal.note(
    `State ${describe(address.state.name)} has nothing for the key ${taggedJson(address.key)} in ${where}; ${remedy}`,
  );
}

const KEY_TYPES = ['string', 'number', 'bigint', 'bytes', 'json'] as const;
type KeyType = (typeof KEY_TYPES)[number];

function parseKey(text: string, type: KeyType): Key {
  const key = type === 'json' ? untagged(parseJson(text)) : fromText(text, type);
  checkKey(key);
  return key;
}

function fromText(text: string, type: Exclude<KeyType, 'json'>): Key {
  if (type === 'string') return text;
  if (type === 'bytes') {
    const bytes = fromBase64(text);
    if (bytes) return new Uint8Array(bytes);
    throw invalid(`The key ${describe(text)} is not base64; give bytes as \`keygroups export\` prints them`);
  }
  if (/^-?\d+$/.test(text)) return type === 'number' ? Number(text) : BigInt(text);
  throw invalid(`The key ${describe(text)} is not an integer; give its digits, or another --key-type`);
}
