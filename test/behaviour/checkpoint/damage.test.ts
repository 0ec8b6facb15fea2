import { describe, expect, it } from 'vitest';
import { readCheckpoint } from 'keygroups';
import { checkpointName } from '../../../src/format/objects.js';
import { dataOf, failure, fill, realStores, Rig, set } from '../../support/rig.js';

const damages: Record<string, (rig: Rig, name: string, bytes: Buffer) => Promise<void>> = {
  missing: (rig, name) => rig.raw.delete([name]),
  empty: (rig, name) => rig.write(name, ''),
  truncated: (rig, name, bytes) => rig.write(name, bytes.subarray(0, -1)),
  lengthened: (rig, name, bytes) => rig.write(name, Buffer.concat([bytes, Buffer.of(0)])),
  altered: (rig, name, bytes) =>
    rig.write(
      name,
      bytes.map((byte, at) => (at === bytes.length >> 1 ? byte ^ 1 : byte)),
    ),
};

describe.each(realStores)('on %s', (_, newRig) => {
  it.each(['sst', 'log', 'record'] as const)(
    'names a damaged %s, and restores the checkpoint before it',
    async (kind) => {
      const rig = await newRig();
      const { job, backend } = await rig.start();
      const olderContents = set(backend, { a: 'older' });
      const older = await job.checkpoint([backend]);
      await fill(backend);
      const latest = await job.checkpoint([backend]);
      const name = kind === 'record' ? checkpointName(latest.id) : dataOf(latest, kind).at(-1)!;
      const bytes = await rig.read(name);
      const dir = rig.dir();
      for (const damage of Object.values(damages)) {
        await damage(rig, name, bytes);
        await expect(rig.backend({ dir })).rejects.toMatchObject(failure('CORRUPT', name));
      }
      expect(await rig.restore(await readCheckpoint(rig.raw, older.id), { dir })).toEqual(olderContents);
    },
  );
});

it('commits again from an older checkpoint while the latest is damaged', async () => {
  const rig = new Rig();
  const { job, backend } = await rig.start();
  const contents = set(backend, { a: 'older' });
  const older = await job.checkpoint([backend]);
  await rig.raw.delete([checkpointName((await job.checkpoint([backend])).id)]);
  await (await rig.job()).checkpoint([await rig.backend({ from: older })]);
  expect(await rig.restore()).toEqual(contents);
});
