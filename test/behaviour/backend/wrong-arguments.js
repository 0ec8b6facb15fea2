// Calls every public function with each argument and option wrong in turn, in a process of its own.
// Prints the calls that threw anything but INVALID, then how many were refused.
import { join } from 'node:path';
import { inspect } from 'node:util';
import * as keygroups from 'keygroups';

const root = process.argv[2];
process.chdir(root); // A wrong string may still be a path.

const cycle = {};
cycle.self = cycle;
const WRONG = [
  undefined,
  null,
  true,
  -1,
  0.5,
  NaN,
  2 ** 60,
  2n ** 70n,
  '',
  'a\0\ud800',
  Symbol('s'),
  () => {},
  {},
  Object.create(null),
  cycle,
  [],
  [undefined],
  Array(2),
  [{}],
  new Map(),
  new Uint16Array(1),
  Promise.resolve(),
];

let refused = 0;

/** Beside INVALID: a value that cannot be encoded, and a checkpoint that says it has a later format. */
function expectedCodes(name, args) {
  if (['set', 'push', 'pushAll'].includes(name)) return ['INVALID', 'CODEC'];
  return ['planRestore', 'assignmentOf'].includes(name) && args[0]?.format === 2 ** 60
    ? ['UNSUPPORTED']
    : ['INVALID'];
}

async function attempt(owner, name, args) {
  try {
    const result = await owner[name](...args);
    if (typeof result?.next === 'function') Array.from(result);
    await result?.close?.();
  } catch (error) {
    if (error instanceof keygroups.KeyGroupsError && expectedCodes(name, args).includes(error.code))
      refused++;
    else console.log(`${name} ${inspect(args, { depth: 1, breakLength: Infinity })}: ${inspect(error)}`);
  }
}

/** `calls` has the right arguments for each function. Each field of a plain object is made wrong too. */
async function misuse(owner, calls) {
  for (const [name, args] of Object.entries(calls)) {
    for (const [index, arg] of args.entries()) {
      const fields = arg?.constructor === Object ? Object.keys(arg) : [];
      for (const wrong of WRONG) {
        await attempt(owner, name, args.with(index, wrong));
        for (const field of fields) await attempt(owner, name, args.with(index, { ...arg, [field]: wrong }));
      }
    }
  }
}

const optional = (...names) => Object.fromEntries(names.map((name) => [name, undefined]));

const store = join(root, 'store');
const job = await keygroups.openJob({ store });
const backend = await keygroups.openBackend({ store, dir: join(root, 'state'), shards: 1 });
const checkpoint = await job.checkpoint([backend]);
const planOptions = { shards: 1, ...optional('operator', 'strategy', 'clip', 'overlapThreshold') };
const backendOptions = {
  store,
  dir: join(root, 'other'),
  ...planOptions,
  ...optional(
    'from',
    'fromStore',
    'range',
    'keyGroups',
    'memoryBytes',
    'cleanStart',
    'lazy',
    'workers',
    'now',
    'signal',
    'onProgress',
    'writeBackRows',
    'changelog',
    'fromChangelog',
    'adoptChangelog',
    'bestEffort',
  ),
};
const stateOptions = optional('codec', 'ttlMs', 'ttlRefresh');
const barrier = optional('offsets', 'meta', 'light', 'signal');

await misuse(keygroups, {
  keyGroupOf: ['k', 128],
  rangeOf: [0, 1, 128],
  subtaskOf: ['k', 1, 128],
  assign: [{ parallelism: 1, ...optional('keyGroups', 'from', 'load') }],
  rangesOf: [0, [0, 1]],
  assignmentOf: [checkpoint, 'default'],
  directoryStore: [store],
  fileChangelog: [join(root, 'log'), optional('partitions')],
  s3Store: [
    {
      bucket: 'bucket',
      ...optional('prefix', 'endpoint', 'region', 'credentials', 'client', 'maxAttempts', 'stallTimeoutMs'),
    },
  ], // Making a store sends nothing.
  planRestore: [checkpoint, { start: 0, end: 1 }, planOptions],
  openBackend: [backendOptions],
  warm: [backendOptions],
  readCheckpoint: [store, checkpoint.id],
  listCheckpoints: [store],
  copyCheckpoint: [{ store, to: join(root, 'copy'), ...optional('id', 'signal') }],
  openJob: [
    {
      store: join(root, 'job'),
      ...optional('keyGroups', 'retain', 'operators', 'onOperatorRemoved', 'signal'),
    },
  ],
});
await misuse(keygroups, { subtaskOf: ['k', [0, 1]] });
// These mean something only beside a changelog.
const logged = { ...backendOptions, changelog: keygroups.fileChangelog(join(root, 'log')) };
for (const field of ['fromChangelog', 'adoptChangelog', 'bestEffort']) {
  for (const wrong of WRONG) await attempt(keygroups, 'openBackend', [{ ...logged, [field]: wrong }]);
}
await misuse(backend.value('v'), { set: [1, 1], get: [1], delete: [1], prefetch: [[1]] });
await misuse(backend.map('m'), {
  set: [1, 1, 1],
  get: [1, 1],
  entries: [1, optional('start', 'end', 'reverse')],
  delete: [1, 1],
  clear: [1, optional('start', 'end')],
});
await misuse(backend.list('l'), { push: [1, 1], pushAll: [1, [1]], values: [1], clear: [1] });
await misuse(backend.timers('t'), { set: [1, 1], delete: [1, 1], due: [1] });
await misuse(job, { commit: [checkpoint.handles], checkpoint: [[backend], barrier] });
await misuse(backend, {
  value: ['v', stateOptions],
  map: ['m', stateOptions],
  list: ['l', stateOptions],
  timers: ['t'],
  drop: ['v'],
  ready: [['k']],
  snapshot: [{ checkpointId: job.nextCheckpointId(), ...barrier }],
  confirm: [1],
});
const move = {
  range: backend.ranges,
  from: await job.checkpoint([backend]),
  ...optional('signal', 'onProgress'),
};
await misuse(backend, { prepare: [move], rescale: [move] });
await backend.close();
await job.close();
console.log(`${refused} refused`);
