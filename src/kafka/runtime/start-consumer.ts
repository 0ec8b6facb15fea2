import { typed } from '../../base/errors.js';
import { LocalCache } from './local-cache.js';
import { Member } from './member.js';
import { checkOptions, type Settings, type Consumer, type ConsumerOptions } from './options.js';
import { Directory } from './query.js';

/**
 * Runs one member of a consumer group, with durable state for each partition that the group gives it. Every
 * message affects state and emitted output exactly once; the handler's other effects happen at least once.
 *
 * After `signal` aborts, it resolves once the partitions are checkpointed and the group is left. However it
 * settles, nothing is left open.
 */
export function runConsumer(options: ConsumerOptions): Promise<void> {
  return startConsumer(options).finished;
}

/** `runConsumer`, with a way to read live state. It never throws: bad options reject `finished`. */
export function startConsumer(options: ConsumerOptions): Consumer {
  return startWith(options, new Directory());
}

export function startWith(options: ConsumerOptions, directory: Directory): Consumer {
  let settings: Settings | undefined;
  const run = async (): Promise<void> => consume((settings = checkOptions(options)), directory);
  return {
    finished: run().finally(() => directory.close()),
    query: (key, read) => directory.query(key, read, (bytes, count) => settings!.partitionOf(bytes, count)),
  };
}

async function consume(settings: Settings, directory: Directory): Promise<void> {
  if (settings.signal?.aborted) return;
  const cache = await LocalCache.open(settings);
  try {
    const connection = await settings.client.connect();
    try {
      await new Member(settings, connection, cache, directory).run();
    } finally {
      await connection.close();
    }
  } catch (error) {
    throw typed(error, `consume ${settings.topics.join(' and ')}`);
  } finally {
    await cache.close();
  }
}
