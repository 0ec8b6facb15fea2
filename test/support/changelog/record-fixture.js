// Records test/fixtures/changelog-1, which later releases must restore. It is never run over an old fixture:
//   node test/support/changelog/record-fixture.js <new directory>
import { mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { fileChangelog, openBackend, openJob } from 'keygroups';

const root = process.argv[2];
mkdirSync(root);
const store = join(root, 'store');
const changelog = fileChangelog(join(root, 'log'), { partitions: 2 });
const open = (name) => openBackend({ store, dir: join(root, name), changelog, shards: 1 });

const job = await openJob({ store });
const [backend, stranger] = [await open('backend'), await open('stranger')];
const commit = (light, offset) => job.checkpoint([backend], { light, offsets: { source: offset } });
const values = backend.value('v');
await commit(false, '0');
for (const key of ['a', 'b', 'c']) values.set(key, 1);
await commit(false, '1');

values.delete('a');
values.set('b', 2);
backend.map('map').set('a', 'field', 2);
backend.list('list').push('a', 2);
backend.timers('timers').set('a', 2);
await commit(true, '2');
// Records to skip, below the committed offset, and to trim, above it.
stranger.value('v').set('c', 'skipped');
await stranger.snapshot({ checkpointId: 1, light: true });
values.set('d', 3);
await commit(true, '3');
values.set('b', 'uncommitted');
await backend.snapshot({ checkpointId: 1, light: true });

await job.close();
await Promise.all([backend.close(), stranger.close()]);
for (const name of ['backend', 'stranger']) rmSync(join(root, name), { recursive: true });
