import type Kafkajs from 'kafkajs';
import { onAbort } from '../../base/abort.js';
import { foreign, hasCode, KeyGroupsError, messageOf } from '../../base/errors.js';
import { nameOf } from '../protocol/brokers.js';
import type { Address, Driver, Link } from '../protocol/driver.js';
import { BrokerError } from '../protocol/failure.js';
import { decompress } from './codecs.js';
import type { Internals, Socket } from './internals.js';
import { requestsOver } from './requests.js';

/** A function that makes up a new broker at each call must not be asked for ever. */
const MAX_SEEDS = 16;

/**
 * kafkajs's sockets, logins and encoders, without its consumer loop and its pool of brokers. That loop rejoins
 * the group without waiting for anyone, and the pool keeps choosing a broker that has hung.
 */
export function kafkajsDriver(kafkajs: typeof Kafkajs, internals: Internals): Driver {
  const { cluster } = internals;
  const { MemberAssignment, MemberMetadata } = kafkajs.AssignerProtocol;
  return {
    async seeds() {
      const seeds = new Map<string, Address>();
      while (seeds.size < MAX_SEEDS) {
        const { host, port } = await cluster.connectionPoolBuilder.build();
        if (seeds.has(nameOf({ host, port }))) break;
        seeds.set(nameOf({ host, port }), { host, port });
      }
      return [...seeds.values()];
    },
    dial: (address, signal) => dial(internals, address, signal),
    async retryFirstContact(attempt) {
      let failure: unknown;
      await cluster
        .retrier((bail) =>
          attempt().catch((error: unknown) => {
            failure = error;
            if (hasCode(error, 'UNAVAILABLE')) throw error;
            bail(error);
          }),
        )
        .catch(() => Promise.reject(failure)); // Without the retrier's wrapping.
    },
    decompress: (codec, bytes) => decompress(kafkajs.CompressionCodecs, codec, bytes),
    consumerProtocol: {
      encodeSubscription: (topics, userData) =>
        MemberMetadata.encode({ version: 0, topics: [...topics], userData }),
      decodeSubscription: (bytes) => MemberMetadata.decode(bytes)!,
      encodeAssignment: (assignment, userData) =>
        MemberAssignment.encode({ version: 0, assignment, userData }),
      decodeAssignment(bytes) {
        const decoded = MemberAssignment.decode(bytes);
        return { partitions: decoded?.assignment ?? {}, userData: decoded?.userData ?? null };
      },
    },
  };
}

async function dial(
  { cluster, logger }: Internals,
  { host, port }: Address,
  signal: AbortSignal,
): Promise<Link> {
  const connectionPool = await cluster.connectionPoolBuilder.build({ host, port });
  const [socket] = connectionPool.pool;
  connectionPool.getConnectionByRequest = () => socket; // One socket, which never reconnects by itself.
  stopIdlePolling(socket);
  const translate = translatingFailures(socket);
  const close = (): void => {
    socket.rejectRequests(new Error('the connection was closed'));
    void socket.disconnect().then(() => socket.socket?.destroy());
  };
  const broker = cluster.brokerPool.createBroker({ connectionPool, logger });
  signal.throwIfAborted();
  const cancel = onAbort(signal, close);
  try {
    await translate(broker.connect());
  } catch (error) {
    close();
    throw error;
  } finally {
    cancel();
  }
  return { isOpen: () => socket.isConnected(), close, ...requestsOver(broker, socket, translate) };
}

/** After its first reply, a kafkajs socket would look for throttled requests every millisecond for ever. */
function stopIdlePolling({ requestQueue: queue }: Socket): void {
  const schedule = queue.scheduleCheckPendingRequests.bind(queue);
  queue.scheduleCheckPendingRequests = () => {
    if (queue.pending.length > 0) schedule();
  };
}

/**
 * kafkajs reports whatever fails during a login as a refused login, a reset connection included, and keeps
 * only its text. So the failure of each request is noted here, and that is what counts.
 */
function translatingFailures(socket: Socket): <T>(work: Promise<T>) => Promise<T> {
  let lastFailure: unknown;
  const send = socket.send.bind(socket);
  socket.send = (exchange) => {
    lastFailure = undefined;
    // Error codes are routine here: each rebalance and most transactions get one. Callers report the rest.
    return send({ ...exchange, logResponseError: false }).catch((error: unknown) => {
      lastFailure ??= error;
      throw error;
    });
  };
  const nameIn = (error: unknown): unknown => (error as Error | undefined)?.name;
  const LOGIN = 'KafkaJSSASLAuthenticationError';
  return (work) =>
    work.catch((thrown: unknown) => {
      const error = nameIn(thrown) === LOGIN ? (lastFailure ?? thrown) : thrown;
      if (nameIn(error) === 'KafkaJSProtocolError')
        throw new BrokerError((error as { code: number }).code, error);
      if (nameIn(error) !== LOGIN) throw foreign(error);
      const message = `Could not log in to Kafka: ${messageOf(error)}; check the client's settings`;
      throw new KeyGroupsError('INVALID', message, { cause: error });
    });
}
