import { expect, it } from 'vitest';
import { platformaticClient } from '../../../src/kafka/client/platformatic.js';

const bootstrapBrokers = ['127.0.0.1:1'];

it.each([
  [undefined, {}, /connection options/],
  [{ brokers: bootstrapBrokers }, {}, /bootstrapBrokers/],
  [{ bootstrapBrokers: [] }, {}, /bootstrapBrokers/],
  [{ bootstrapBrokers: [{ host: '127.0.0.1' }] }, {}, /bootstrapBrokers/],
  [{ bootstrapBrokers, clientId: 7 }, {}, /clientId/],
  [{ bootstrapBrokers, retries: -1 }, {}, /retries/],
  [{ bootstrapBrokers }, null, /options/],
  [{ bootstrapBrokers }, { sessionTimeoutMs: 10, heartbeatIntervalMs: 10 }, /heartbeatIntervalMs/],
])('is INVALID for bad input %#', (client, options, message) => {
  expect(() => platformaticClient(client as never, options as never)).toThrow(
    expect.objectContaining({ code: 'INVALID', message: expect.stringMatching(message) }),
  );
});

it.runIf(process.versions.node.startsWith('20.'))(
  'is UNSUPPORTED on Node 20, and names a way out',
  async () => {
    await expect(platformaticClient({ bootstrapBrokers }).connect()).rejects.toMatchObject({
      code: 'UNSUPPORTED',
      message: expect.stringContaining('kafkajsClient'),
    });
  },
);
