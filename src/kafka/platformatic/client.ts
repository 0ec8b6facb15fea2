// No exported type here mentions @platformatic/kafka, so the declarations check for a user who has not
// installed it.
import { checkFields, type Fields } from '../../base/options.js';
import { checkInteger, MAX_INT32 } from '../../base/arguments.js';
import { invalid, KeyGroupsError } from '../../base/errors.js';
import type { KafkaClient } from '../client.js';
import { connectThrough } from '../protocol/connection.js';
import { checkClientOptions, type ClientOptions } from '../protocol/options.js';
import { platformaticDriver } from './driver.js';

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
