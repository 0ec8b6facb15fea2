import { KeyGroupsError, messageOf } from '../../base/errors.js';
import type { Backend } from '../../index.js';
import { untilAborted } from '../../base/abort.js';
import type { Checkpointer } from './checkpointer.js';
import type { KafkaBatch, KafkaMessage } from '../client.js';
import type { OpenPartition } from './open-partition.js';
import { retrying } from '../outage.js';
import { announce, type Ownership, taskOf } from './ownership.js';

/** Feeds a partition's messages to the handler. Once `signal` aborts, it returns between two messages. */
export async function processMessages(
  owned: Ownership,
  { backend, offset }: OpenPartition,
  checkpointer: Checkpointer,
  signal: AbortSignal,
): Promise<void> {
  const readAhead = (from: bigint): Promise<KafkaBatch> => {
    const batch = read(owned, from, signal);
    batch.catch(() => {}); // It is awaited only if the batch before it goes well.
    return batch;
  };
  try {
    for (let next = readAhead(offset); ;) {
      const { messages, nextOffset } = await next;
      next = readAhead(nextOffset);
      if (messages.length > 0) await handleAll(owned, messages, backend, checkpointer, signal);
      checkpointer.advance(nextOffset);
    }
  } catch (error) {
    if (!signal.aborted || error !== signal.reason) throw error;
  }
}

async function handleAll(
  { settings, turns, name }: Ownership,
  messages: readonly KafkaMessage[],
  backend: Backend,
  checkpointer: Checkpointer,
  signal: AbortSignal,
): Promise<void> {
  const { handler, prefetch } = settings;
  try {
    await prefetch?.(messages, backend);
  } catch (cause) {
    throw userFailure(`prefetch failed in ${name}`, cause);
  }
  let turnEndsAt = 0;
  for (const message of messages) {
    if (performance.now() >= turnEndsAt) turnEndsAt = await turns.next();
    signal.throwIfAborted();
    const { offset } = message;
    checkpointer.beginMessage();
    try {
      const result = handler(message, backend);
      if (isThenable(result)) await result;
    } catch (cause) {
      throw userFailure(`The handler failed at offset ${offset} of ${name}`, cause);
    }
    checkpointer.advance(offset + 1n);
  }
}

function read(owned: Ownership, offset: bigint, signal: AbortSignal): Promise<KafkaBatch> {
  const request = { topic: owned.settings.topic, partition: owned.partition, offset };
  return retrying(taskOf(owned, 'read'), signal, async () => {
    const batch = await untilAborted(owned.connection.read(request), signal);
    return batch ?? { messages: [], nextOffset: await offsetInstead(owned, offset, signal) };
  });
}

async function offsetInstead(owned: Ownership, missing: bigint, signal: AbortSignal): Promise<bigint> {
  const { topic, onOffsetOutOfRange } = owned.settings;
  const { start, end } = await untilAborted(
    owned.connection.bounds({ topic, partition: owned.partition }),
    signal,
  );
  if (start <= missing && missing <= end) {
    throw new KeyGroupsError(
      'UNAVAILABLE',
      `The brokers disagree on the offsets of ${owned.name}; retry later`,
    );
  }
  if (onOffsetOutOfRange === 'fail') {
    const why =
      missing < start ? 'messages were deleted unread' : 'the log was truncated or the topic recreated';
    throw new KeyGroupsError(
      'NOT_FOUND',
      `The state of ${owned.name} is at offset ${missing}, but its log runs from ${start} to ${end}: ${why}; rebuild the state in a new store, or set onOffsetOutOfRange to 'earliest' or 'latest'`,
    );
  }
  const offset = onOffsetOutOfRange === 'earliest' ? start : end;
  announce(owned, 'reset', offset);
  return offset;
}

function isThenable(value: unknown): value is PromiseLike<unknown> {
  return typeof (value as Partial<PromiseLike<unknown>> | null | undefined)?.then === 'function';
}

function userFailure(what: string, cause: unknown): KeyGroupsError {
  const message = `${what}: ${messageOf(cause)}; fix it and start the consumer again, which resumes from the last checkpoint`;
  return new KeyGroupsError('HANDLER', message, { cause });
}
