// The parts of kafkajs 2.2 that are used here and that its declarations leave out. They are why the peer
// dependency is held to that version.
import type { Cluster, Kafka, Logger } from 'kafkajs';
import { invalid } from '../../base/errors.js';
import type { Address } from '../protocol/driver.js';

/** A reply as kafkajs decodes it, or one of its undeclared classes. The broker tests check each use. */
// oxlint-disable-next-line typescript/no-explicit-any
export type Untyped = any;

export interface Internals {
  readonly logger: Logger;
  readonly cluster: Cluster & {
    /** Without an address, it takes the seeds in turn. It opens no socket yet. */
    connectionPoolBuilder: { build(address?: Address): Promise<Pool> };
    brokerPool: { createBroker(options: { connectionPool: Pool; logger: Logger }): RawBroker };
    retrier(attempt: (bail: (error: unknown) => void) => Promise<unknown>): Promise<unknown>;
  };
}

export interface Pool extends Address {
  /** The second is for fetches. */
  pool: [Socket, Socket];
  getConnectionByRequest(): Socket;
}

export interface Socket {
  socket?: { destroy(): void };
  requestQueue: { pending: unknown[]; scheduleCheckPendingRequests(): void };
  isConnected(): boolean;
  send(exchange: Exchange): Promise<Untyped>;
  rejectRequests(error: Error): void;
  disconnect(): Promise<unknown>;
}

/** A request, and how to read its reply. */
export interface Exchange {
  request: { apiKey: number; apiVersion: number; apiName: string; encode(): Promise<unknown> };
  response: { decode(bytes: Buffer): unknown; parse(decoded: unknown): unknown };
  logResponseError?: boolean;
}

/** kafkajs's `Broker`, which has a method for each request that it knows. */
export type RawBroker = Record<RequestName, (request?: unknown) => Promise<Untyped>> & {
  /** What the broker supports, by API key. */
  versions: Record<number, { minVersion: number; maxVersion: number } | undefined>;
  lookupRequest(...api: unknown[]): (fields: unknown) => Exchange;
};

type RequestName =
  | 'connect'
  | 'metadata'
  | 'describeConfigs'
  | 'findGroupCoordinator'
  | 'fetch'
  | 'listOffsets'
  | 'joinGroup'
  | 'syncGroup'
  | 'heartbeat'
  | 'offsetCommit'
  | 'leaveGroup'
  | 'describeGroups'
  | 'produce'
  | 'initProducerId'
  | 'addPartitionsToTxn'
  | 'addOffsetsToTxn'
  | 'txnOffsetCommit'
  | 'endTxn';

/** kafkajs hands its cluster to partition assigners and to nobody else. The consumer made here never runs. */
export function internalsOf(kafka: Kafka): Internals {
  let context: Internals | undefined;
  const capture = (given: unknown): never => void (context = given as Internals) as never;
  kafka.consumer({ groupId: 'unused', allowAutoTopicCreation: false, partitionAssigners: [capture] });
  if (!context) throw invalid('kafkajsClient was given a look-alike; pass a Kafka from kafkajs 2.2 itself');
  return context;
}
