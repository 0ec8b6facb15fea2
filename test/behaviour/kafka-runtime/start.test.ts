import { expect, it } from 'vitest';
import { freshJob, patchedClient } from '../../support/kafka-consumer.js';

it.each([{ memoryBytes: 2 ** 20 }, { standby: [2] }])(
  'is INVALID for %o on two partitions, before it joins',
  async (options) => {
    const refusal = { code: 'INVALID', message: expect.stringContaining(Object.keys(options)[0]!) };
    const client = patchedClient(() => ({ join: () => expect.unreachable() }));
    await expect(
      (await freshJob(2)).start({ ...options, client, outageTimeoutMs: 0 }).done,
    ).rejects.toMatchObject(refusal);
  },
);
