import { describe, expect, it } from 'vitest';
import { failure, Rig, set } from '../../support/rig.js';

describe('an operator that is left out', () => {
  it('is refused if it has state, and fences nobody', async () => {
    const rig = new Rig();
    const job = await rig.job({ operators: ['count', 'stateless'] });
    const backends = [await rig.backend({ operator: 'count' }), await rig.backend({ operator: 'stateless' })];
    set(backends[0]!, { a: '1' });
    await job.checkpoint(backends);

    const renamed = rig.job({ operators: ['counter', 'stateless'] });
    await expect(renamed).rejects.toMatchObject(failure('INVALID', '"count"'));
    await job.checkpoint(backends);
    await rig.job({ operators: ['count'] });
    expect(await rig.restore(undefined, { operator: 'count' })).toEqual({ a: '1' });
  });

  it("is dropped with onOperatorRemoved: 'drop', which a restart need not repeat", async () => {
    const rig = new Rig();
    const job = await rig.job({ operators: ['sessions'] });
    const backend = await rig.backend({ operator: 'sessions' });
    set(backend, { a: '1' });
    await job.checkpoint([backend]);
    await rig.job({ operators: ['visits'], onOperatorRemoved: 'drop' });
    await rig.job({ operators: ['visits'] });
    const { handles } = await (await rig.job()).checkpoint([await rig.backend({ operator: 'visits' })]);
    expect(handles).toMatchObject([{ operator: 'visits' }]);
  });

  it('is INVALID with another word', async () => {
    const opening = new Rig().job({ onOperatorRemoved: 'keep' as never });
    await expect(opening).rejects.toMatchObject(failure('INVALID', 'onOperatorRemoved'));
  });
});
