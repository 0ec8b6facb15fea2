import { describe, expect, it } from 'vitest';
import { failure, Rig, set } from '../../support/rig.js';

describe("onOperatorRemoved: 'fail'", () => {
  it('refuses to leave out an operator that has state, and fences nobody', async () => {
    const rig = new Rig();
    const job = await rig.job({ operators: ['count', 'stateless'], onOperatorRemoved: 'fail' });
    const backends = [await rig.backend({ operator: 'count' }), await rig.backend({ operator: 'stateless' })];
    set(backends[0]!, { a: '1' });
    await job.checkpoint(backends);

    const renamed = rig.job({ operators: ['counter', 'stateless'], onOperatorRemoved: 'fail' });
    await expect(renamed).rejects.toMatchObject(failure('INVALID', '"count"'));
    await job.checkpoint(backends);
    await rig.job({ operators: ['count'], onOperatorRemoved: 'fail' });
    expect(await rig.restore(undefined, { operator: 'count' })).toEqual({ a: '1' });
  });

  it('is INVALID with another word', async () => {
    const opening = new Rig().job({ onOperatorRemoved: 'keep' as never });
    await expect(opening).rejects.toMatchObject(failure('INVALID', 'onOperatorRemoved'));
  });
});
