import { type Channel, channel } from 'node:diagnostics_channel';

/** The message on each `node:diagnostics_channel` channel. Later releases may add channels and fields. */
export interface DiagnosticEvents {
  /** A snapshot ended. It failed if `error` is there. */
  'keygroups:snapshot': {
    dir: string;
    operator: string;
    checkpointId: number;
    pauseMs: number;
    durationMs: number;
    bytesUploaded: number;
    error?: unknown;
  };
  /** A commit ended. It failed if `error` is there. */
  'keygroups:commit': { store: string; checkpointId: number; durationMs: number; error?: unknown };
  /** `openBackend` or `rescale` ended. It failed if `error` is there. */
  'keygroups:restore': {
    dir: string;
    operator: string;
    checkpointId: number | undefined;
    durationMs: number;
    bytesDownloaded: number;
    bytesReused: number;
    error?: unknown;
  };
  /** A lazy restore has advanced. It is over when `shardsRemote` is 0, and has failed for good if `error` is there. */
  'keygroups:arrival': {
    dir: string;
    shardsRemote: number;
    bytesRemote: number;
    bytesTotal: number;
    error?: unknown;
  };
  /** A read held the event loop while it waited for the store. */
  'keygroups:blocking-read': { dir: string; durationMs: number };
  /** A storage request failed and is about to be sent again. */
  'keygroups:retry': { store: string; action: string; attempt: number; delayMs: number; error: unknown };
  /** RocksDB held up a write, and with it the event loop. */
  'keygroups:stall': { dir: string; durationMs: number };
  /** A shard, or the pieces of one cell, was rewritten without its garbage. */
  'keygroups:rebuild': {
    dir: string;
    range: { readonly start: number; readonly end: number };
    reason: 'garbage' | 'pieces' | 'requested';
    bytesReclaimed: number;
    durationMs: number;
  };
  /** A Kafka consumer's partition moved on in its life. `dir` is the consumer's. */
  'keygroups:partition': {
    group: string;
    topic: string;
    partition: number;
    dir: string;
    event: 'assigned' | 'restored' | 'checkpointed' | 'fenced' | 'reset' | 'released' | 'warmed';
    /** Of the next message, for `restored`, `checkpointed`, `reset` and `warmed`. */
    offset: bigint | undefined;
  };
  /** Work that nobody awaits failed. `where` is a store, a local directory or a channel. */
  'keygroups:background-error': { task: string; where: string; error: unknown };
}

/** Held for good: when Node 20 has collected an unused channel, it can drop those who subscribe just after. */
const channels: Record<keyof DiagnosticEvents, Channel> = {
  'keygroups:snapshot': channel('keygroups:snapshot'),
  'keygroups:commit': channel('keygroups:commit'),
  'keygroups:restore': channel('keygroups:restore'),
  'keygroups:arrival': channel('keygroups:arrival'),
  'keygroups:blocking-read': channel('keygroups:blocking-read'),
  'keygroups:retry': channel('keygroups:retry'),
  'keygroups:stall': channel('keygroups:stall'),
  'keygroups:rebuild': channel('keygroups:rebuild'),
  'keygroups:partition': channel('keygroups:partition'),
  'keygroups:background-error': channel('keygroups:background-error'),
};

type Subscriber = (event: unknown, name: string) => unknown;

/**
 * A subscriber that throws or rejects is a background error. Node's `publish` would let it end the process, and
 * has no public way to reach the subscribers, so this reads its list of them.
 */
export function publish<Name extends keyof DiagnosticEvents>(
  name: Name,
  event: DiagnosticEvents[Name],
): void {
  const subscribers = Reflect.get(channels[name], '_subscribers') as Subscriber[] | undefined;
  if (!subscribers) return channels[name].publish(event);
  for (const subscriber of subscribers.slice()) {
    (async () => subscriber(event, name))().catch((error: unknown) => {
      if (name === 'keygroups:background-error') return; // There is nobody left to tell.
      publish('keygroups:background-error', { task: 'call a subscriber', where: name, error });
    });
  }
}
