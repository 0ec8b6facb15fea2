import { subscribe, unsubscribe } from 'node:diagnostics_channel';
import { join } from 'node:path';
import { type Backend, type ObjectStore, directoryStore, openBackend, readCheckpoint } from 'keygroups';
import {
  type Consumer,
  type ConsumerOptions,
  type KafkaClient,
  type KafkaConnection,
  type KafkaMessage,
  startConsumer,
} from 'keygroups/kafka';
import { onTestFinished } from 'vitest';
import type { DiagnosticEvents } from '../../src/base/diagnostics.js';
import { tempDir } from './temp-dir.js';
import { clusterClient, type ClusterTopic, clusterTopic, eventually } from './test-cluster.js';

type PartitionEvent = DiagnosticEvents['keygroups:partition'];

/** An interval that no test lasts for. */
export const NEVER_MS = 3_600_000;

export function count(message: KafkaMessage, backend: Backend): void {
  const counts = backend.value<number, string>('counts');
  const key = String(message.key);
  counts.set(key, (counts.get(key) ?? 0) + 1);
}

export interface TestMember {
  readonly dir: string;
  readonly done: Promise<void>;
  readonly query: Consumer['query'];
  readonly status: Consumer['status'];
  /** `<partition>@<offset>` of each message given to the handler. */
  readonly handled: string[];
  /** The backends given to the handler, by partition, latest last. */
  readonly backends: Map<number, Backend[]>;
  /** The partitions of its events of one kind, in order. */
  seen(event: PartitionEvent['event']): number[];
  /** The partitions that are restored and not yet released, ascending. */
  open(): number[];
  /** Retries `check`, and fails at once if the consumer does. */
  until(check: () => unknown): Promise<void>;
  stop(): Promise<void>;
}

export interface TestJob extends ClusterTopic {
  readonly store: string;
  /** Starts a member that counts keys, and stops it when the running test ends. */
  start(options?: Partial<ConsumerOptions>): TestMember;
  /** One message for each letter, as its key. */
  sendKeys(partition: number, letters: string): Promise<void>;
  /** What a partition's latest checkpoint holds. */
  stored(partition: number): Promise<{ offset: number; counts: Record<string, number> }>;
  /** The job's stores, with `before` awaited ahead of each call. */
  intercepted(before: (call: StoreCall) => unknown): (name: string) => ObjectStore;
}

export interface StoreCall {
  partition: number;
  method: 'create' | 'put' | 'get';
  name: string;
}

export async function freshJob(partitions: number, store: string = tempDir()): Promise<TestJob> {
  const source = await clusterTopic(partitions);
  const { topic, group } = source;
  return {
    ...source,
    store,
    start: (options) => startMember({ ...(!options?.topics && { topic }), group, store, ...options }),
    sendKeys: (partition, letters) => source.send(letters.split('').map((key) => ({ partition, key }))),
    async stored(partition) {
      const location = `${store}/${topic}-${partition}`;
      const from = (await readCheckpoint(location)) ?? null;
      const backend = await openBackend({ store: location, from, dir: tempDir(), shards: 1 });
      const counts = Object.fromEntries(backend.value<number, string>('counts').entries());
      await backend.close();
      return { offset: Number(from?.offsets[`${topic}/${partition}`] ?? -1), counts };
    },
    intercepted: (before) => (storeName) => {
      const inner = directoryStore(join(store, storeName));
      const partition = Number(storeName.split('-').at(-1));
      const hook = async (method: StoreCall['method'], name: string) => before({ partition, method, name });
      return {
        ...inner,
        create: (name, ...rest) => hook('create', name).then(() => inner.create(name, ...rest)),
        put: (name, ...rest) => hook('put', name).then(() => inner.put(name, ...rest)),
        get: (name, ...rest) => hook('get', name).then(() => inner.get(name, ...rest)),
      };
    },
  };
}

/** The messages on a diagnostics channel, until the running test ends. */
export function listenTo<Name extends keyof DiagnosticEvents>(name: Name): DiagnosticEvents[Name][] {
  const events: DiagnosticEvents[Name][] = [];
  const listener = (event: unknown): void => void events.push(event as DiagnosticEvents[Name]);
  subscribe(name, listener);
  onTestFinished(() => void unsubscribe(name, listener));
  return events;
}

/** A client whose connections have some of their calls replaced. */
export function patchedClient(
  patch: (real: KafkaConnection) => Partial<KafkaConnection>,
  client: KafkaClient = clusterClient(),
): KafkaClient {
  return {
    async connect() {
      const real = await client.connect();
      return { ...real, ...patch(real) };
    },
  };
}

/** Holds whoever awaits `passed` until `open`. */
export function gate(): { passed: Promise<void>; open: () => void } {
  let open!: () => void;
  const passed = new Promise<void>((resolve) => (open = resolve));
  return { passed, open };
}

function startMember(
  options: Partial<ConsumerOptions> & Pick<ConsumerOptions, 'group' | 'store'>,
): TestMember {
  const { dir = tempDir(), handler = count, client = clusterClient() } = options;
  const allEvents = listenTo('keygroups:partition');
  const events = (): PartitionEvent[] => allEvents.filter((one) => one.dir === dir);
  const controller = new AbortController();
  const handled: string[] = [];
  const backends = new Map<number, Backend[]>();
  const {
    finished: done,
    query,
    status,
  } = startConsumer({
    checkpointIntervalMs: NEVER_MS,
    ...options,
    client,
    dir,
    signal: controller.signal,
    handler(message, backend, context) {
      handled.push(`${message.partition}@${message.offset}`);
      const earlier = backends.get(message.partition) ?? [];
      if (earlier.at(-1) !== backend) backends.set(message.partition, [...earlier, backend]);
      return handler(message, backend, context);
    },
  });
  const settled = done.catch(() => {});
  onTestFinished(() => {
    controller.abort();
    return settled;
  });
  return {
    dir,
    done,
    query,
    status,
    handled,
    backends,
    seen: (event) => events().flatMap((one) => (one.event === event ? [one.partition] : [])),
    open() {
      const open = new Set<number>();
      for (const { event, partition } of events()) {
        if (event === 'restored') open.add(partition);
        if (event === 'released') open.delete(partition);
      }
      return [...open].sort((a, b) => a - b);
    },
    async until(check) {
      await Promise.race([eventually(check), done.then(check)]);
    },
    stop() {
      controller.abort();
      return done;
    },
  };
}
