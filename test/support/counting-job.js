// A job for tests to kill. It counts an endless stream of events, in which event n has the key n % KEYS, so
// the right counts follow from the offset alone. It checks them after its restore, and prints a line of
// JSON for each thing that it does. Its argument is a CountingJob (counting-process.ts), as JSON.
import assert from 'node:assert/strict';
import { randomBytes } from 'node:crypto';
import { subscribe } from 'node:diagnostics_channel';
import { writeSync } from 'node:fs';
import { join } from 'node:path';
import { assign, assignmentOf, directoryStore, openBackend, openJob, rangesOf, subtaskOf } from 'keygroups';

const KEYS = 500;
const {
  store: path,
  dir,
  parallelism = 1,
  checkpoints = Infinity,
  ending = 'exit',
  arriveAfter,
  rebuilds,
  rescales,
} = JSON.parse(process.argv[2]);
const say = (event, fields) => writeSync(1, `${JSON.stringify({ event, ...fields })}\n`);
const onProgress = ({ phase }) => say(phase);
const hang = (event) => new Promise(() => say(event));
process.stdin.on('end', () => process.exit(1)).resume(); // It never outlives the test.

let hangInUpload = false;
const directory = directoryStore(path);
const store = { ...directory };
for (const method of ['create', 'get', 'delete']) {
  store[method] = (...args) => (say(method), directory[method](...args));
}
store.put = (name, body, options) => (
  say('put'),
  directory.put(name, hangInUpload ? half(body) : body, options)
);
async function* half(body) {
  for await (const chunk of body) {
    yield chunk.subarray(0, chunk.length >> 1);
    await hang('hanging');
  }
}

let letArrive;
const mayArrive = new Promise((resolve) => (letArrive = resolve));
// The thread that fetches cannot open our wrapper of the store.
const lazily = { store: path, lazy: true, lazyTuning: { beforeArrival: () => mayArrive } };
const upkeep = { periodMs: 10, garbageShare: 0.05, minGarbageBytes: 1 };
subscribe('keygroups:rebuild', () => say('rebuilt'));

const job = await openJob({ store, retain: 2 });
const latest = rescales && (await job.latest());
let assignment = assign({ parallelism, from: latest ? assignmentOf(latest) : undefined });
const backends = await Promise.all(
  Array.from({ length: parallelism }, (_, subtask) =>
    openBackend({
      store,
      dir: join(dir, String(subtask)),
      range: rangesOf(subtask, assignment),
      shards: 2,
      memoryBytes: 2 ** 19,
      workers: 1,
      onProgress,
      ...(arriveAfter !== undefined && lazily),
      ...(rebuilds && { upkeep }),
    }),
  ),
);
const states = backends.map((backend) => backend.value('counts'));
const stateOf = (key) => states[subtaskOf(key, assignment)];

let offset = Number(backends[0].restored.checkpoint?.offsets.events ?? 0);
for (let key = 0; key < KEYS; key++) {
  const expected = Math.floor(offset / KEYS) + (key < offset % KEYS ? 1 : 0);
  assert.equal(stateOf(key).get(key)?.count ?? 0, expected, `the count of key ${key} at offset ${offset}`);
}
say('restored', {
  offset,
  bytesDownloaded: backends.reduce((sum, { restored }) => sum + restored.bytesDownloaded, 0),
});

/** Says when background work begins and ends. */
function watch(isBusy, begins, ends) {
  let busy = false;
  const look = () => {
    if (busy === backends.some((backend) => isBusy(backend.stats()))) return;
    busy = !busy;
    say(busy ? begins : ends);
  };
  look();
  return setInterval(look, 1);
}
const watches = [];
if (arriveAfter !== undefined)
  watches.push(watch(({ shardsRemote }) => shardsRemote > 0, 'remote', 'arrived'));
if (rebuilds) watches.push(watch(({ rebuilding }) => rebuilding, 'rebuilding', 'resting'));

const nextKeys = (events) => Array.from({ length: events }, () => offset++ % KEYS);
const add = (key) =>
  stateOf(key).set(key, { count: (stateOf(key).get(key)?.count ?? 0) + 1, padding: randomBytes(400) });

function count(events) {
  nextKeys(events).forEach(add);
  say('counted');
}

async function checkpoint() {
  const committed = job.checkpoint(backends, { offsets: { events: String(offset) } });
  count(37); // After the cut.
  say('committed', { offset: Number((await committed).offsets.events) });
}

async function rescale(prepared) {
  const next = Array.from({ length: 128 }, (_, group) => Math.floor((group + offset) / 27) % parallelism);
  const forEach = (call) => Promise.all(backends.map((backend, at) => call(backend, rangesOf(at, next))));
  say('rescaling');
  if (prepared) await forEach((backend, range) => backend.prepare({ range }));
  const from = job.checkpoint(backends, { offsets: { events: String(offset) } });
  const moved = forEach((backend, range) => backend.rescale({ range, from, onProgress }));
  const keys = nextKeys(37);
  const stays = (key) => subtaskOf(key, next) === subtaskOf(key, assignment);
  const held = keys.filter((key) => !stays(key));
  keys.filter(stays).forEach(add);
  say('committed', { offset: Number((await from).offsets.events) });
  await moved;
  assignment = next;
  held.forEach(add);
  say('rescaled');
}

for (let done = 0; done < checkpoints; done++) {
  if (done === arriveAfter) {
    say('arriving');
    letArrive();
  }
  count(301);
  if (rebuilds && done % 2 === 0)
    for (const backend of backends) void backend[done % 4 ? 'idle' : 'compact']();
  await (rescales && done % 2 === 0 ? rescale(done % 4 > 0) : checkpoint());
}
if (ending === 'hang in upload') {
  hangInUpload = true;
  count(301);
  await checkpoint();
}
if (ending === 'flush and hang') {
  const tableBytes = () => backends[0].stats().tableBytes;
  for (const before = tableBytes(); tableBytes() === before;) {
    count(301);
    await new Promise(setImmediate);
  }
  await hang('hanging');
}
watches.forEach(clearInterval);
await Promise.all([...backends, job].map((owner) => owner.close()));
process.exit(0);
