// Counts an endless stream, checks what it restored against the stream, and runs until it is killed.
// It prints a line for each stage that it reaches.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { assign, fileChangelog, openBackend, openJob, rangesOf, readCheckpoint, subtaskOf } from 'keygroups';

const KEYS = 300;
const { root, topic, parallelism, cleanStart, mayRewind, rescales } = JSON.parse(process.argv[2]);
const store = join(root, 'store');

async function connectKafka() {
  const [{ default: kafkajs }, { kafkaChangelog, kafkajsClient }] = await Promise.all([
    import('kafkajs'),
    import('keygroups/kafka'),
  ]);
  const kafka = new kafkajs.Kafka({
    brokers: [process.env.KEYGROUPS_TEST_KAFKA],
    logLevel: 0,
    connectionTimeout: 30_000,
  });
  return kafkaChangelog({ client: kafkajsClient(kafka), topic });
}

const keyOf = (event) => `key-${(event * 7919) % KEYS}`;

/** Adds one to a key's count, and deletes it at 5, so that a record lost or applied twice shows. */
function apply(event, stateOf) {
  const key = keyOf(event);
  const state = stateOf(key);
  const count = (state.get(key)?.count ?? 0) + 1;
  if (count === 5) state.delete(key);
  else state.set(key, { count, event, padding: 'x'.repeat(600) });
}

const changelog = topic ? await connectKafka() : fileChangelog(join(root, 'log'), { partitions: 2 });
const job = await openJob({ store });
let assignment = assign({ parallelism });
const onProgress = ({ phase }) => console.log(phase);
async function restore(from) {
  const opened = [];
  try {
    for (let subtask = 0; subtask < parallelism; subtask++) {
      const [dir, range] = [join(root, `subtask-${subtask}`), rangesOf(subtask, assignment)];
      // With so little memory, changes reach the log between commits.
      const small = { shards: 1, workers: 1, memoryBytes: 2 ** 18 };
      opened.push(
        await openBackend({ store, dir, range, from, changelog, cleanStart, onProgress, ...small }),
      );
    }
    return opened;
  } catch (error) {
    // With a compaction lag of seconds, a slow restart may outlast it.
    if (error.code !== 'INEXACT' || !mayRewind || from) throw error;
    await Promise.all(opened.map((backend) => backend.close()));
    console.log('rewound');
    return restore(await readCheckpoint(store, error.snapshotId));
  }
}

const backends = await restore(undefined);
const states = backends.map((backend) => backend.value('counts'));

let next = Number(backends[0].restored.checkpoint?.offsets.events ?? 0);
const model = new Map();
for (let event = 0; event < next; event++) apply(event, () => model);
assert.deepEqual(new Map(states.flatMap((state) => [...state.entries()])), model);
const sum = (name) => backends.reduce((total, { restored }) => total + restored.changelog[name], 0);
console.log('restored', next, sum('recordsReplayed'), sum('recordsTrimmed'));

const stateOf = (key) => states[subtaskOf(key, assignment)];

/** Resolves to the events that it held back, since their keys are on their way to other owners. */
async function handle(events, owners = assignment) {
  const held = [];
  for (const end = next + events; next < end; next++) {
    if (subtaskOf(keyOf(next), owners) === subtaskOf(keyOf(next), assignment)) apply(next, stateOf);
    else held.push(next);
    if (next % 100 === 0) await nextTurn();
  }
  return held;
}

for (let commits = 1; ; commits++) {
  await handle(430);
  const offset = next;
  const from = job.checkpoint(backends, {
    light: commits % 5 > 0,
    offsets: { events: String(offset) },
  });
  const isRescale = rescales && commits % 3 === 2;
  const owners = isRescale
    ? assignment.map((_, group) => Math.floor((group + offset) / 40) % parallelism)
    : assignment;
  const moved = Promise.all(
    isRescale
      ? backends.map((backend, at) => backend.rescale({ range: rangesOf(at, owners), from, onProgress }))
      : [],
  );
  console.log('cut');
  const held = await handle(430, owners);
  await from;
  console.log('committed', offset);
  await moved;
  assignment = owners;
  for (const event of held) apply(event, stateOf);
  if (isRescale) console.log('rescaled');
}
