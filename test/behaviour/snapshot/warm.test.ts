import { expect, it } from 'vitest';
import { rangeOf, subtaskOf, warm } from 'keygroups';
import { hold } from '../../support/intercepted-store.js';
import { contentsOf, fill, Rig, rows, set } from '../../support/rig.js';

it('leaves nothing to download if nothing changed, and fetches only its range', async () => {
  const rig = new Rig();
  const job = await rig.job();
  const backend = await rig.backend({ shards: 2 });
  await fill(backend);
  const { bytes } = await job.checkpoint([backend]);
  const options = { store: rig.store, dir: rig.dir(), range: rangeOf(1, 2), shards: 2 };
  await warm(options);
  rig.store.calls.length = 0;
  await warm(options);
  const { restored } = await rig.backend(options);
  expect(rig.store.calls.filter((call) => call.includes('data/'))).toEqual([]);
  expect(restored.bytesReused).toBe(restored.plan.bytes);
  expect(restored.bytesReused).toBeLessThan(bytes);
});

it("cuts over with at most 10% of a cold restore's bytes, averaged over rounds of 1% updates", async () => {
  const rig = new Rig();
  const job = await rig.job();
  const sizing = { shards: 4, memoryBytes: 2 ** 23 };
  const backend = await rig.backend(sizing);
  const contents = set(backend, rows(10_000));
  await job.checkpoint([backend]);
  const options = { store: rig.store, dir: rig.dir(), range: rangeOf(0, 2), ...sizing };
  let [downloaded, cold] = [0, 0];
  for (let round = 0; round < 20; round++) {
    await warm(options);
    Object.assign(contents, set(backend, rows(100, round + 1, 100 * round)));
    await job.checkpoint([backend]);
    const next = await rig.backend(options);
    downloaded += next.restored.bytesDownloaded;
    cold += next.restored.plan.bytes;
    await next.close();
  }
  expect(downloaded).toBeGreaterThan(0);
  expect(downloaded / cold).toBeLessThanOrEqual(0.1);
  const share = Object.entries(contents).filter(([key]) => subtaskOf(key, 2) === 0);
  expect(await rig.restore(undefined, options)).toEqual(Object.fromEntries(share));
});

it.each(['warm', 'open'])(
  'goes on to the newer checkpoint when the one that it %ss expires',
  async (call) => {
    const rig = new Rig();
    const job = await rig.job({ store: rig.raw, retain: 1 });
    const backend = await rig.backend({ store: rig.raw });
    await fill(backend);
    await job.checkpoint([backend]);
    const [held, dir] = [hold(rig.store, /^get data/), rig.dir()];
    const fetching =
      call === 'warm'
        ? warm({ store: rig.store, dir })
        : rig.backend({ dir }).then((opened) => opened.close());
    await held.reached;
    const contents = await fill(backend, 1);
    await backend.compact();
    await job.checkpoint([backend]);
    await job.collect();
    held.release();
    await fetching;
    const opened = await rig.backend({ dir });
    expect([opened.restored.bytesDownloaded, contentsOf(opened)]).toEqual([0, contents]);
  },
);
