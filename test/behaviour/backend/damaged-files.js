// Damages each kind of file under an open backend in turn, then uses the backend, in a process of its own.
// Prints as JSON how each call ended: `exact`, or its error's code. A wrong answer ends the process.
import assert from 'node:assert/strict';
import { readdirSync, readFileSync, rmSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { KeyGroupsError, openBackend, openJob } from 'keygroups';

const KEYS = Array.from({ length: 1000 }, (_, key) => key);
const valueOf = (key) => `${key * 2654435761}`.repeat(5);

const FILES = { table: /\.sst$/, log: /\.log$/, manifest: /MANIFEST-\d+$/, current: /CURRENT$/ };
const DAMAGE = {
  overwritten: (path) => writeFileSync(path, Buffer.alloc(readFileSync(path).length, 0x55), { flag: 'r+' }),
  emptied: (path) => truncateSync(path, 0),
  removed: (path) => rmSync(path),
};

async function outcomeOf(call) {
  try {
    await call();
    return 'exact';
  } catch (error) {
    if (!(error instanceof KeyGroupsError)) throw error;
    return error.code;
  }
}

const store = join(process.argv[2], 'store');
const options = { store, dir: join(process.argv[2], 'state'), shards: 1, memoryBytes: 2 ** 20 };
const job = await openJob({ store });
const first = await openBackend(options);
for (const key of KEYS) first.value('v').set(key, valueOf(key));
const from = await job.checkpoint([first]);
await first.close();

const outcomes = {};
for (const [file, pattern] of Object.entries(FILES)) {
  for (const [damage, apply] of Object.entries(DAMAGE)) {
    const backend = await openBackend({ ...options, from });
    const state = backend.value('v');
    const expectAll = () => KEYS.forEach((key) => assert.equal(state.get(key), valueOf(key)));
    const paths = readdirSync(options.dir, { recursive: true }).filter(
      (path) => path.includes('/work/') && pattern.test(path),
    );
    assert.notEqual(paths.length, 0);
    for (const path of paths) apply(join(options.dir, path));

    outcomes[`${file} ${damage}`] = {
      prefetch: await outcomeOf(() => state.prefetch(KEYS)),
      get: await outcomeOf(expectAll),
      scan: await outcomeOf(() => assert.equal([...state.entries()].length, KEYS.length)),
      write: await outcomeOf(() => KEYS.forEach((key) => backend.value('w').set(key, valueOf(key)))),
      snapshot: await outcomeOf(() => backend.snapshot({ checkpointId: job.nextCheckpointId() })),
      close: await outcomeOf(() => backend.close()),
    };
  }
}
await job.close();
console.log(JSON.stringify(outcomes));
