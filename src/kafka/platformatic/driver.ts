import type * as Platformatic from '@platformatic/kafka';
import { onAbort } from '../../base/abort.js';
import { pause } from '../../base/backoff.js';
import { foreign, hasCode, invalid, KeyGroupsError, messageOf } from '../../base/errors.js';
import type { Address, Driver, Link } from '../protocol/driver.js';
import { BrokerError } from '../protocol/failure.js';
import { MAX_INT32 } from '../../base/arguments.js';
import { type Library, requestsOver, type Send } from './requests.js';

export interface ConnectionSettings {
  readonly bootstrapBrokers: readonly (string | Address)[];
  readonly clientId: string;
  /** The options of the library's `Connection`. */
  readonly socket: object;
  readonly requestTimeoutMs: number;
  readonly retries: number;
  readonly retryDelayMs: number;
}

/**
 * The library's sockets, logins, codecs and requests, without its `Consumer`, which rejoins the group without
 * waiting for a checkpoint.
 */
export function platformaticDriver(library: Library, settings: ConnectionSettings): Driver {
  const seeds = settings.bootstrapBrokers.map((broker) => library.parseBroker(broker));
  const unusable = seeds.find(({ port }) => !Number.isInteger(port) || port < 1 || port > 65_535);
  if (unusable) throw invalid(`The broker ${unusable.host} has no valid port; write it as host:port`);
  return {
    seeds: async () => seeds,
    dial: (address, signal) => dial(library, settings, address, signal),
    async retryFirstContact(attempt) {
      for (let left = settings.retries; ; left--) {
        try {
          return await attempt();
        } catch (error) {
          if (left === 0 || !hasCode(error, 'UNAVAILABLE')) throw error;
        }
        await pause(settings.retryDelayMs);
      }
    },
    decompress: (codec, bytes) => library.compressionsAlgorithmsByBitmask[codec]!.decompressSync(bytes),
    consumerProtocol: {
      encodeSubscription: (topics, userData) =>
        library.encodeConsumerProtocolSubscription({ version: 0, topics: [...topics], userData }),
      decodeSubscription: library.decodeConsumerProtocolSubscription,
      encodeAssignment(partitions, userData) {
        const assignedPartitions = Object.entries(partitions).map(([topic, own]) => ({
          topic,
          partitions: own,
        }));
        return library.encodeConsumerProtocolAssignment({ version: 0, assignedPartitions, userData });
      },
      decodeAssignment(bytes) {
        const { assignedPartitions, userData } = library.decodeConsumerProtocolAssignment(bytes);
        const entries = assignedPartitions.map(({ topic, partitions }) => [topic, partitions] as const);
        return { partitions: Object.fromEntries(entries), userData };
      },
    },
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
  const send: Send = async (request, extraMs = 0) => {
    const timeoutMs = Math.min(requestTimeoutMs + extraMs, MAX_INT32);
    const timer = setTimeout(() => {
      fault ??= new Error(`${host}:${port} did not answer in ${timeoutMs} ms`);
      close();
    }, timeoutMs);
    try {
      return await request(connection);
    } catch (error) {
      throw translated(library, fault ?? error);
    } finally {
      clearTimeout(timer);
    }
  };

  const cancel = onAbort(signal, close);
  try {
    await send(async () => connection.connect(host, port));
    const { apiKeys } = await send(() => library.apiVersionsV1.api.async(connection, '', ''));
    const { key, version } = library.offsetFetchV7.api; // The newest request that is used.
    if (!apiKeys.some(({ apiKey, maxVersion }) => apiKey === key && maxVersion >= version)) {
      throw new KeyGroupsError(
        'UNSUPPORTED',
        `The broker ${host}:${port} is too old; use Kafka 2.5 or later`,
      );
    }
  } catch (error) {
    close();
    throw error;
  } finally {
    cancel();
  }
  return { isOpen: () => connection.isConnected(), close, ...requestsOver(library, send) };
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
