// What `--changelog` names: a directory, a Kafka topic, or a module for anything that needs code.
import { resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import { describe, invalid, KeyGroupsError, messageOf } from '../base/errors.js';
import { fileChangelog } from '../changelog/file/file-changelog.js';
import type { Changelog } from '../changelog/types.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import type { KafkaClient } from '../kafka/client.js';
import { storedSource } from '../kafka/runtime/source-record.js';

/** `partition` is the input partition, if the checkpoint is a Kafka consumer's. */
type ChangelogOf = (partition: number | undefined) => Changelog;

export async function openChangelogs(
  locations: readonly string[] = [],
): Promise<(checkpoint: CheckpointRecord) => Changelog[]> {
  const named = await Promise.all(locations.map(changelogAt));
  return (checkpoint) => named.map((changelogOf) => changelogOf(partitionOf(checkpoint)));
}

/** A consumer's offsets are all named `<topic>/<partition>`. */
function partitionOf(checkpoint: CheckpointRecord): number | undefined {
  const [source] = storedSource(checkpoint) ? Object.keys(checkpoint.offsets) : [];
  const number = /\/(\d+)$/.exec(source ?? '')?.[1];
  return number === undefined ? undefined : Number(number);
}

async function changelogAt(location: string): Promise<ChangelogOf> {
  if (/^kafka:/i.test(location)) return inKafka(location);
  if (/\.[cm]?js$/.test(location)) return fromModule(location);
  const changelog = fileChangelog(location);
  return () => changelog;
}

async function inKafka(location: string): Promise<ChangelogOf> {
  const [, brokers, topic, own] = /^kafka:\/\/([^/@]+)\/([\w.-]+)(?:\/(\d+))?\/?$/i.exec(location) ?? [];
  // The message leaves the location out, because it may hold a secret.
  if (!brokers || !topic)
    throw invalid('The changelog is not kafka://host:port/topic; for TLS or a password, name a .js module');
  const { kafkaChangelog, kafkajsClient, platformaticClient } = await import('../kafka/index.js');
  // Both clients are optional, so use the one that the project has.
  const client: KafkaClient = await import('kafkajs').then(
    ({ default: { Kafka, logLevel } }) =>
      kafkajsClient(
        new Kafka({ brokers: brokers.split(','), connectionTimeout: 10_000, logLevel: logLevel.NOTHING }),
      ),
    () => platformaticClient({ bootstrapBrokers: brokers.split(',') }),
  );
  return (partition) =>
    kafkaChangelog({ client, topic, partition: own === undefined ? partition : Number(own) });
}

async function fromModule(path: string): Promise<ChangelogOf> {
  const module = (await import(pathToFileURL(resolve(path)).href).catch((cause: unknown) => {
    throw new KeyGroupsError('INVALID', `Could not load ${path}: ${messageOf(cause)}; check the module`, {
      cause,
    });
  })) as { default?: Changelog | ChangelogOf };
  return (partition) => {
    const changelog = typeof module.default === 'function' ? module.default(partition) : module.default;
    if (typeof changelog?.connect === 'function') return changelog;
    throw invalid(
      `${path} gave ${describe(changelog)}; make its default export a Changelog, or a function from a partition to one`,
    );
  };
}
