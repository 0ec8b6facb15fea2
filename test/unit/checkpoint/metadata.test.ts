import { existsSync } from 'node:fs';
import { expect, it } from 'vitest';
import { type Checkpoint, type Handle, readCheckpoint } from 'keygroups';
import { checkpointName, encodeRecord, MAX_RECORD_BYTES } from '../../../src/format/objects.js';
import { failure, Rig, set } from '../../support/rig.js';

async function committed() {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  set(backend, { a: '1' });
  const checkpoint = await job.checkpoint([backend]);
  await job.collect();
  return { rig, job, backend, checkpoint, name: checkpointName(checkpoint.id) };
}

it.each<[string, RegExp, string]>([
  ['an object outside the store', /"object":"[^"]*"/, '"object":"../../outside"'],
  ['an object that climbs out of data/', /"object":"data\//, '"object":"data/../data/'],
  ['an absolute object', /"object":"/, '"object":"/'],
  ['a head for an object', /"object":"[^"]*"/, '"object":"heads/0000001000000001"'],
  ['a file id outside the local directory', /"id":"[0-9a-f]*"/, '"id":"../../../outside"'],
  ['a path for a file number', /"number":\d+/, '"number":"../1"'],
  ['a path for a range', /"start":0/, '"start":"/../x"'],
  ['parts that do not add up', /"size":\d+/, '"size":1'],
  ['a negative size', /"size":/g, '"size":-'],
  ['handles that leave a gap', /"end":128/g, '"end":127'],
  ['an offset that is no string', /"offsets":\{\}/, '"offsets":{"s":1}'],
])('refuses a checkpoint with %s, stored or passed in', async (_, pattern, replacement) => {
  const { rig, checkpoint, name } = await committed();
  const forged = JSON.parse(JSON.stringify(checkpoint).replace(pattern, replacement)) as Checkpoint;
  await rig.write(name, encodeRecord(forged));
  const dir = rig.dir();
  await expect(rig.backend({ dir })).rejects.toMatchObject(failure('CORRUPT', name));
  await expect(rig.backend({ dir, from: forged })).rejects.toMatchObject(
    failure('INVALID', 'Not a checkpoint'),
  );
  expect(existsSync(dir)).toBe(false);
});

it("refuses one checkpoint's record under another's name", async () => {
  const { rig, job, backend, name } = await committed();
  const later = checkpointName((await job.checkpoint([backend])).id);
  await rig.write(later, await rig.read(name));
  await expect(readCheckpoint(rig.raw)).rejects.toMatchObject(failure('CORRUPT', later));
});

it('is UNSUPPORTED for a record, a checkpoint or a handle in a newer format', async () => {
  const { rig, job, checkpoint, name } = await committed();
  const unsupported = failure('UNSUPPORTED', 'format 3');
  await expect(rig.backend({ from: { ...checkpoint, format: 3 } as Checkpoint })).rejects.toMatchObject(
    unsupported,
  );
  await expect(job.commit([{ ...checkpoint.handles[0], format: 3 } as Handle])).rejects.toMatchObject(
    unsupported,
  );
  await rig.write(name, String(await rig.read(name)).replace('"format":1', '"format":3'));
  await expect(rig.backend()).rejects.toMatchObject(unsupported);
  await expect(rig.job()).rejects.toMatchObject(unsupported);
  expect(await rig.names('epochs')).toHaveLength(1);
});

it('ignores fields that it does not know', async () => {
  const { rig, checkpoint, name } = await committed();
  await rig.write(
    name,
    encodeRecord({ ...checkpoint, added: 1, handles: [{ ...checkpoint.handles[0], added: 1 }] }),
  );
  expect(await readCheckpoint(rig.raw)).toEqual(checkpoint);
});

it('neither writes nor reads a record over 64 MiB', async () => {
  const { rig, job, backend, checkpoint, name } = await committed();
  const limit = String(64 * 2 ** 20);
  const offsets = { huge: 'x'.repeat(MAX_RECORD_BYTES / 2) }; // Stored in the handle and in the checkpoint.
  await expect(job.checkpoint([backend], { offsets })).rejects.toMatchObject(failure('INVALID', limit));
  expect(await job.latest()).toEqual(checkpoint);
  await rig.write(name, Buffer.alloc(MAX_RECORD_BYTES + 1));
  await expect(job.latest()).rejects.toMatchObject(failure('CORRUPT', limit));
});
