import { connect, type Socket } from 'node:net';
import { expect, it } from 'vitest';
import { freshJob } from '../../support/kafka-consumer.js';
import { testClient } from '../../support/kafka.js';

it('carries on when its connections to Kafka break', async () => {
  const job = await freshJob(2);
  const sockets: Socket[] = [];
  const client = testClient(
    {},
    {
      socketFactory: ({ host, port, onConnect }) =>
        sockets[sockets.push(connect(port, host, onConnect)) - 1]!,
    },
  );
  const member = job.start({ client, checkpointIntervalMs: 20 });
  for (let round = 1; round <= 4; round++) {
    for (const partition of [0, 1]) await job.sendKeys(partition, 'a');
    await member.until(async () => expect(await job.committedOffsets()).toEqual([round, round]));
    if (round < 4) for (const socket of sockets) socket.destroy(new Error('cut'));
  }
  await member.stop();
  expect(await job.stored(1)).toEqual({ offset: 4, counts: { a: 4 } });
  expect(sockets.filter((socket) => !socket.destroyed && !socket.writableEnded)).toHaveLength(0);
});
