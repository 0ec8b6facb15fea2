// A client on the sockets, logins and codecs of @platformatic/kafka, without its `Consumer`, which rejoins the group
// without waiting for a checkpoint.
//
// No exported type here mentions the library, so the declarations check for a user who has not installed it.
import { promisify } from 'node:util';
import type * as Platformatic from '@platformatic/kafka';
import { onAbort } from '../../base/abort.js';
import { checkInteger, MAX_INT32 } from '../../base/arguments.js';
import { retry } from '../../base/backoff.js';
import { foreign, hasCode, invalid, KeyGroupsError, messageOf } from '../../base/errors.js';
import { checkFields, type Fields } from '../../base/options.js';
import type { Driver, Link } from './cluster.js';
import { checkClientOptions, type ClientOptions, connectThrough } from './connection.js';
import { type Address, BrokerError } from './requests.js';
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

const FIELDS: Fields<PlatformaticConnection> = {
  bootstrapBrokers: true,
  clientId: true,
  tls: true,
  tlsServerName: true,
  sasl: true,
  keepAlive: true,
  connectTimeout: true,
  requestTimeout: true,
  retries: true,
  retryDelay: true,
};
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
  const {
    bootstrapBrokers,
    clientId = 'keygroups',
    requestTimeout = 30_000,
    retries = 3,
    retryDelay = 1000,
    ...socket
  } = checkFields('The connection options of platformaticClient', client, FIELDS, OTHER_SOCKET_FIELDS);
  if (
    !Array.isArray(bootstrapBrokers) ||
    bootstrapBrokers.length === 0 ||
    !bootstrapBrokers.every(isBroker)
  ) {
    throw invalid("bootstrapBrokers must be an array of one or more brokers, such as ['kafka:9092']");
  }
  if (typeof clientId !== 'string') throw invalid('clientId must be a string');
  const connection = {
    bootstrapBrokers: [...bootstrapBrokers],
    clientId,
    socket,
    requestTimeoutMs: checkInteger('requestTimeout', requestTimeout, 1, MAX_INT32),
    retries: retries === true ? Infinity : checkInteger('retries', retries || 0, 0, MAX_INT32),
    retryDelayMs: checkInteger('retryDelay', retryDelay, 0, MAX_INT32),
  };
  const settings = checkClientOptions('platformaticClient', options);
  return { connect: async () => connectThrough(platformaticDriver(await load(), connection), settings) };
}

function isBroker(broker: unknown): boolean {
  if (typeof broker === 'string') return broker !== '';
  const { host, port } = (broker ?? {}) as { host?: unknown; port?: unknown };
  return typeof host === 'string' && host !== '' && Number.isInteger(port);
}

async function load() {
  // It would load on Node 20, and fail only at its first request.
  if (Number.parseInt(process.versions.node) < 22) {
    const message = `@platformatic/kafka does not run on Node ${process.versions.node}; use Node 22.22, 24.6 or later, or kafkajsClient`;
    throw new KeyGroupsError('UNSUPPORTED', message);
  }
  try {
    return await import('@platformatic/kafka');
  } catch (cause) {
    const message = 'Could not load @platformatic/kafka; run npm install @platformatic/kafka';
    throw new KeyGroupsError('UNSUPPORTED', message, { cause });
  }
}

interface ConnectionSettings {
  readonly bootstrapBrokers: readonly (string | Address)[];
  readonly clientId: string;
  /** The options of the library's `Connection`. */
  readonly socket: object;
  readonly requestTimeoutMs: number;
  readonly retries: number;
  readonly retryDelayMs: number;
}

function platformaticDriver(library: Library, settings: ConnectionSettings): Driver {
  const seeds = settings.bootstrapBrokers.map((broker) => library.parseBroker(broker));
  const unusable = seeds.find(({ port }) => !Number.isInteger(port) || port < 1 || port > 65_535);
  if (unusable) throw invalid(`The broker ${unusable.host} has no valid port; write it as host:port`);
  return {
    seeds: async () => seeds,
    dial: (address, signal) => dial(library, settings, address, signal),
    retryFirstContact: (attempt) =>
      retry(attempt, (error, failures) => {
        if (failures > settings.retries || !hasCode(error, 'UNAVAILABLE')) throw error;
        return settings.retryDelayMs;
      }),
    decompress: (codec, bytes) => library.compressionsAlgorithmsByBitmask[codec]!.decompressSync(bytes),
  };
}

async function dial(
  library: Library,
  { clientId, socket, requestTimeoutMs }: ConnectionSettings,
  { host, port }: Address,
  signal: AbortSignal,
): Promise<Link> {
  // The library has one timeout for all requests, but a join may take as long as a rebalance.
  const connection = new library.Connection(clientId, { ...socket, requestTimeout: MAX_INT32 });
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

  const cancel = onAbort(signal, close);
  try {
    await inTime(async () => connection.connect(host, port));
  } catch (error) {
    close();
    throw error;
  } finally {
    cancel();
  }
  return {
    isOpen: () => connection.isConnected(),
    close,
    send([, key, version], body, heldMs) {
      const write = (): Platformatic.Writer => library.Writer.create().append(body);
      const send = promisify<Buffer | undefined>((done) =>
        connection.send(
          key,
          version,
          write,
          (_id, _key, _version, reply) => reply.buffer.buffer,
          false,
          false,
          done,
        ),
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
