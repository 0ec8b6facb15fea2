// A client on the sockets, logins and codecs of @platformatic/kafka, without its `Consumer`, which rejoins the group
// without waiting for a checkpoint.
//
// No exported type here mentions the library, so the declarations check for a user who has not installed it.
import { promisify } from 'node:util';
import type * as Platformatic from '@platformatic/kafka';
import * as v from 'valibot';
import {
  checkInteger,
  MAX_INT32,
  CheckedLater,
  integer,
  parseOptions,
  type Schemas,
} from '../../base/options.js';
import { retry } from '../../base/waiting.js';
import { foreign, hasCode, invalid, KeyGroupsError, messageOf } from '../../base/errors.js';
import type { Link } from './cluster.js';
import { type ClientOptions, clientOn, notInstalled } from './connection.js';
import type { Address } from './requests.js';
import { BrokerError } from './failures.js';
import type { KafkaClient } from './types.js';

type Library = typeof Platformatic;

/** The connection options of @platformatic/kafka. Its other options for a socket are passed on to it too. */
export interface PlatformaticConnection {
  /** `host:port`, or objects. */
  bootstrapBrokers: readonly (string | { host: string; port: number })[];
  /** Default `keygroups`. */
  clientId?: string | undefined;
  tls?: object | undefined;
  tlsServerName?: string | boolean | undefined;
  sasl?: object | undefined;
  keepAlive?: object | undefined;
  /** In milliseconds. Default 5,000. */
  connectTimeout?: number | undefined;
  /** In milliseconds. Default 30,000. */
  requestTimeout?: number | undefined;
  /** Of the first contact with the brokers. Default 3; true is for ever. */
  retries?: number | boolean | undefined;
  /** In milliseconds. Default 1,000. */
  retryDelay?: number | undefined;
}

const CONNECTION_OPTIONS = {
  bootstrapBrokers: v.custom<PlatformaticConnection['bootstrapBrokers']>(
    (brokers) => Array.isArray(brokers) && brokers.length > 0 && brokers.every(isBroker),
    "an array of one or more brokers, such as ['kafka:9092']",
  ),
  clientId: v.optional(v.string('a string'), 'keygroups'),
  tls: CheckedLater,
  tlsServerName: CheckedLater,
  sasl: CheckedLater,
  keepAlive: CheckedLater,
  connectTimeout: CheckedLater,
  requestTimeout: v.optional(integer(1, MAX_INT32), 30_000),
  retries: v.optional(CheckedLater, 3),
  retryDelay: v.optional(integer(0, MAX_INT32), 1000),
} satisfies Schemas<PlatformaticConnection>;
const OTHER_SOCKET_FIELDS = [
  'ssl',
  'maxInflights',
  'connectionsMaxIdle',
  'handleBackPressure',
  'ownerId',
  'context',
];

/** A client on @platformatic/kafka 2, which needs Node 22.22 or 24.6. */
export function platformaticClient(client: PlatformaticConnection, options: ClientOptions = {}): KafkaClient {
  const what = 'The connection options of platformaticClient';
  const given = parseOptions(what, client, CONNECTION_OPTIONS, OTHER_SOCKET_FIELDS);
  const brokers = [...given.bootstrapBrokers];
  const retries =
    given.retries === true ? Infinity : checkInteger('retries', given.retries || 0, 0, MAX_INT32);
  // The library picks out the options of a socket. It has one timeout for all requests, but a join may take minutes.
  const socket: object = { ...client, requestTimeout: MAX_INT32 };
  return clientOn('platformaticClient', options, async () => {
    const library = await load();
    const seeds = brokers.map((broker) => library.parseBroker(broker));
    const unusable = seeds.find(({ port }) => !Number.isInteger(port) || port < 1 || port > 65_535);
    if (unusable) throw invalid(`The broker ${unusable.host} has no valid port; write it as host:port`);
    return {
      seeds: async () => seeds,
      linkTo: async (address) =>
        linkOn(library, new library.Connection(given.clientId, socket), address, given.requestTimeout),
      retryFirstContact: (attempt) =>
        retry(attempt, (error, failures) => {
          if (failures > retries || !hasCode(error, 'UNAVAILABLE')) throw error;
          return given.retryDelay;
        }),
      decompress: (codec, bytes) => library.compressionsAlgorithmsByBitmask[codec]!.decompressSync(bytes),
    };
  });
}

function isBroker(broker: unknown): boolean {
  if (typeof broker === 'string') return broker !== '';
  const { host, port } = (broker ?? {}) as { host?: unknown; port?: unknown };
  return typeof host === 'string' && host !== '' && Number.isInteger(port);
}

function load(): Promise<Library> {
  // It would load on Node 20, and fail only at its first request.
  if (Number.parseInt(process.versions.node) < 22) {
    const message = `@platformatic/kafka does not run on Node ${process.versions.node}; use Node 22.22, 24.6 or later, or kafkajsClient`;
    throw new KeyGroupsError('UNSUPPORTED', message);
  }
  return import('@platformatic/kafka').catch((cause: unknown) => notInstalled('@platformatic/kafka', cause));
}

function linkOn(
  library: Library,
  connection: Platformatic.Connection,
  { host, port }: Address,
  requestTimeoutMs: number,
): Link {
  const close = (): void => {
    connection.close(() => {});
    connection.socket?.destroy();
  };
  /** Why the socket ended. The request that was in progress is only told that it did. */
  let fault: unknown;
  connection.on('error', (error) => {
    fault ??= error;
    close();
  });
  const inTime = async <T>(work: () => Promise<T>, extraMs = 0): Promise<T> => {
    const timeoutMs = Math.min(requestTimeoutMs + extraMs, MAX_INT32);
    const timer = setTimeout(() => {
      fault ??= new Error(`${host}:${port} did not answer in ${timeoutMs} ms`);
      close();
    }, timeoutMs);
    try {
      return await work();
    } catch (error) {
      throw translated(library, fault ?? error);
    } finally {
      clearTimeout(timer);
    }
  };
  return {
    connect: () => inTime(async () => connection.connect(host, port)),
    isOpen: () => connection.isConnected(),
    close,
    send([, key, version], body, heldMs) {
      const write = (): Platformatic.Writer => library.Writer.create().append(body);
      const bytesOf = (_id: number, _key: number, _version: number, reply: Platformatic.Reader): Buffer =>
        reply.buffer.buffer;
      const send = promisify<Buffer | undefined>((done) =>
        connection.send(key, version, write, bytesOf, false, false, done),
      );
      return inTime(send, heldMs) as Promise<Buffer>;
    },
  };
}

/** A login counts as refused only if the broker or the settings say so, and not if the socket broke during it. */
function translated({ findErrorBy, ProtocolError, UserError }: Library, error: unknown): unknown {
  const find = (code: string) => findErrorBy<Platformatic.GenericError>(error as Error, 'code', code);
  const answer = find(ProtocolError.code);
  if (answer) return new BrokerError(answer.apiCode, answer);
  const mistake = find(UserError.code);
  // The library takes a reset during the TLS handshake for a broker without TLS, but a restart causes one too.
  if (!mistake || hasCode(mistake.cause, 'ECONNRESET')) return foreign(error);
  const message = `Could not connect to Kafka: ${messageOf(mistake)}; check the client's settings`;
  return new KeyGroupsError('INVALID', message, { cause: error });
}
