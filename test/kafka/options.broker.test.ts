import { expect, it } from 'vitest';
import { freshJob } from '../support/kafka-consumer.js';

it.each([{ memoryBytes: 2 ** 20 }, { standby: [2] }])(
  'is INVALID for %o on two partitions',
  async (options) => {
    const refusal = { code: 'INVALID', message: expect.stringContaining(Object.keys(options)[0]!) };
    await expect((await freshJob(2)).start(options).done).rejects.toMatchObject(refusal);
  },
);
