// Every later release must pass these on the stored bytes as they are.
import { cpSync, readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { expect, it } from 'vitest';
import {
  assign,
  assignmentOf,
  listCheckpoints,
  rangeOf,
  rangesOf,
  readCheckpoint,
  subtaskOf,
} from 'keygroups';
import { ASSIGNMENTS, codec, KEYS, TTL_MS, WRITTEN_AT } from '../../fixtures/format-2/contents.js';
import { Rig } from '../../support/rig.js';

const fixture = (name: string): string =>
  fileURLToPath(new URL(`../../fixtures/${name}/store`, import.meta.url));

it.each([
  ['the first checkpoint as it was assigned', 0, ASSIGNMENTS[0]!, false],
  ['the second as it was assigned, lazily', 1, ASSIGNMENTS[1]!, true],
  ['the second in even ranges', 1, assign({ parallelism: 3, keyGroups: 8 }), false],
])('restores %s', async (_, at, assignment, lazy) => {
  const rig = new Rig('directory');
  cpSync(fixture('format-2'), rig.raw.location, { recursive: true });
  const from = (await readCheckpoint(rig.raw, (await listCheckpoints(rig.raw))[at]!.id))!;
  expect(assignmentOf(from)).toEqual(ASSIGNMENTS[at]);
  expect(from.offsets).toEqual({ events: `${at + 1}` });

  let now = WRITTEN_AT + TTL_MS - 1;
  const backends = await Promise.all(
    [0, 1, 2, 3].map((subtask) =>
      rig.backend({ store: rig.raw, from, lazy, range: rangesOf(subtask, assignment), now: () => now }),
    ),
  );
  for (const [index, key] of KEYS.entries()) {
    const backend = backends[subtaskOf(key, assignment)]!;
    expect(backend.value('value').get(key)).toEqual({ index, at: new Date(index) });
    expect(backend.value('expiring').get(key)).toBe(index);
    expect(backend.value('custom', { codec }).get(key)).toBe(index);
    expect([...backend.map('map').entries(key)]).toEqual([['field', index]]);
    expect([...backend.list('list').values(key)]).toEqual(['before', 'after'].slice(0, at + 1));
    expect([...backend.timers('timers').entries()]).toContainEqual({ key, time: index });
  }
  now++;
  expect(backends.flatMap((backend) => [...backend.value('expiring').entries()])).toEqual([]);
  expect(backends.flatMap((backend) => [...backend.value('value').entries()])).toHaveLength(KEYS.length);
});

/** The format of the latest record as it is stored, and the names of its fields and of its handles'. */
function storedFields(store: string): unknown {
  const folder = join(store, 'checkpoints');
  const text = readFileSync(join(folder, readdirSync(folder).sort().at(-1)!), 'utf8');
  const { format, body } = JSON.parse(text);
  return [format, [body, ...body.handles.slice(0, 2)].map((one) => [one.format, Object.keys(one).sort()])];
}

it('is not used by a job in the even ranges of rangeOf, which stores the fields that 5703241 did', async () => {
  const rig = new Rig('directory');
  const job = await rig.job();
  const backends = await Promise.all([0, 1].map((subtask) => rig.backend({ range: rangeOf(subtask, 2) })));
  for (const key of KEYS) backends[subtaskOf(key, 2)]!.value('value').set(key, 1);
  await job.checkpoint(backends);
  expect(storedFields(rig.raw.location)).toEqual(storedFields(fixture('states-5703241')));
});
