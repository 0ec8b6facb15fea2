// Checks on the arguments that a consumer, its output and `repartition` share. Each throws INVALID.
import { describe, invalid } from '../../base/errors.js';
import type { KafkaClient } from '../client.js';

export function must(holds: boolean, name: string, value: unknown, expected: string): void {
  if (!holds) throw invalid(`${name} must be ${expected}, not ${describe(value)}`);
}

export function checkClient(client: KafkaClient): void {
  const expected = 'a KafkaClient, such as kafkajsClient(kafka)';
  must(typeof client?.connect === 'function', 'client', client, expected);
}

export function checkGroup(group: string): void {
  must(typeof group === 'string' && group !== '', 'group', group, 'the name of a consumer group');
}

export function checkTopic(name: string, topic: unknown): string {
  const isTopic = typeof topic === 'string' && /^(?!\.\.?$)[\w.-]{1,249}$/.test(topic);
  must(isTopic, name, topic, '1 to 249 letters, digits, ".", "-" and "_"');
  return topic as string;
}

export function checkTopics({ topic, topics }: { topic?: unknown; topics?: unknown }): string[] {
  if (topics === undefined) return [checkTopic('topic', topic)];
  if (topic !== undefined) throw invalid('Give topic or topics, not both');
  const isList = Array.isArray(topics) && topics.length > 0 && new Set(topics).size === topics.length;
  must(isList, 'topics', topics, 'an array of one or more different topics');
  return Array.from(topics as unknown[], (one) => checkTopic('Each of topics', one));
}

/** A message's key or value as bytes. */
export function bytesOf(name: string, value: unknown): Buffer {
  if (typeof value === 'string') return Buffer.from(value);
  if (value instanceof Uint8Array) return Buffer.from(value.buffer, value.byteOffset, value.length);
  throw invalid(`${name} must be a string or a Uint8Array, not ${describe(value)}`);
}
