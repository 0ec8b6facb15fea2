// A client on kafkajs's sockets and logins, without its consumer loop and its pool of brokers. That loop rejoins the
// group without waiting for anyone, and the pool keeps choosing a broker that has hung.
//
// No exported type here mentions kafkajs, so the declarations check for a user who has not installed it.
import type { Cluster, CompressionCodecs, Kafka, Logger } from 'kafkajs';
import { describe, foreign, hasCode, invalid, KeyGroupsError, messageOf } from '../../base/errors.js';
import { type Driver, type Link, nameOf } from './cluster.js';
import { type ClientOptions, clientOn, notInstalled } from './connection.js';
import type { Address } from './requests.js';
import { BrokerError } from './failures.js';
import type { KafkaClient } from './types.js';

/** Adapts a kafkajs `Kafka`, which holds the brokers, TLS, SASL and logging settings. */
export function kafkajsClient(
  kafka: { consumer(config: never): unknown },
  options: ClientOptions = {},
): KafkaClient {
  if (typeof kafka?.consumer !== 'function') {
    throw invalid(`kafkajsClient takes a kafkajs Kafka, not ${describe(kafka)}; pass new Kafka({ brokers })`);
  }
  return clientOn('kafkajsClient', options, async () => {
    const kafkajs = await import('kafkajs').catch((cause: unknown) => notInstalled('kafkajs', cause));
    return kafkajsDriver(internalsOf(kafka as Kafka), kafkajs.default.CompressionCodecs);
  });
}

/** The parts of kafkajs 2.2 that its declarations leave out. They are why the peer dependency is held to that version. */
interface Internals {
  readonly logger: Logger;
  readonly cluster: Cluster & {
    /** Without an address, it takes the seeds in turn. It opens no socket yet. */
    connectionPoolBuilder: { build(address?: Address): Promise<Pool> };
    brokerPool: {
      createBroker(options: { connectionPool: Pool; logger: Logger }): { connect(): Promise<void> };
    };
    retrier(attempt: (bail: (error: unknown) => void) => Promise<unknown>): Promise<unknown>;
  };
}

interface Pool extends Address {
  /** The second is for fetches. */
  pool: [Socket, Socket];
  getConnectionByRequest(): Socket;
}

interface Socket {
  socket?: { destroy(): void };
  requestTimeout: number;
  requestQueue: { pending: unknown[]; scheduleCheckPendingRequests(): void };
  isConnected(): boolean;
  send(exchange: object): Promise<Buffer>;
  rejectRequests(error: Error): void;
  disconnect(): Promise<unknown>;
}

/** kafkajs hands its cluster to partition assigners and to nobody else. The consumer made here never runs. */
function internalsOf(kafka: Kafka): Internals {
  let context: Internals | undefined;
  const capture = (given: unknown): never => void (context = given as Internals) as never;
  kafka.consumer({ groupId: 'unused', allowAutoTopicCreation: false, partitionAssigners: [capture] });
  if (!context) throw invalid('kafkajsClient was given a look-alike; pass a Kafka from kafkajs 2.2 itself');
  return context;
}

/** A function that makes up a new broker at each call must not be asked for ever. */
const MAX_SEEDS = 16;

function kafkajsDriver(internals: Internals, codecs: typeof CompressionCodecs): Driver {
  const { cluster } = internals;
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
    linkTo: (address) => linkTo(internals, address),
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
    decompress: (codec, bytes) => decompress(codecs, codec, bytes),
  };
}

async function linkTo({ cluster, logger }: Internals, { host, port }: Address): Promise<Link> {
  const connectionPool = await cluster.connectionPoolBuilder.build({ host, port });
  const [socket] = connectionPool.pool;
  connectionPool.getConnectionByRequest = () => socket; // One socket, which never reconnects by itself.
  stopIdlePolling(socket);
  const translate = translatingFailures(socket);
  return {
    connect: () => translate(cluster.brokerPool.createBroker({ connectionPool, logger }).connect()),
    isOpen: () => socket.isConnected(),
    close() {
      socket.rejectRequests(new Error('the connection was closed'));
      void socket.disconnect().then(() => socket.socket?.destroy());
    },
    send([apiName, apiKey, apiVersion], body, heldMs) {
      // The two fields are all that kafkajs wants of an `Encoder`.
      const request = { apiName, apiKey, apiVersion, encode: () => ({ buf: body, buffer: body }) };
      const response = { decode: (bytes: Buffer) => bytes, parse: (bytes: Buffer) => bytes };
      return translate(socket.send({ request, response, requestTimeout: socket.requestTimeout + heldMs }));
    },
  };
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
    return send(exchange).catch((error: unknown) => {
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

type Decompress = (bytes: Buffer) => Promise<Buffer>;

/** Java wraps Snappy blocks in a frame: | these 8 bytes | two versions: i32 | ( length: i32 | block )* | */
const XERIAL_MAGIC = Buffer.from('\x82SNAPPY\0', 'latin1');
const XERIAL_HEADER_BYTES = 16;

/** By the number in a batch's attributes. kafkajs brings only gzip, which is 1. */
const BUILT_IN: Readonly<Record<number, Decompress>> = {
  2: unsnappy,
  3: async (bytes) => (await import('lz4-napi')).decompressFrameSync(bytes),
  4: unzstd,
};

/** A codec that the user has registered with kafkajs comes first. */
function decompress(registry: typeof CompressionCodecs, codec: number, bytes: Buffer): Promise<Buffer> {
  let registered: { decompress: Decompress };
  try {
    registered = registry[codec as keyof typeof registry]();
  } catch {
    return BUILT_IN[codec]!(bytes); // kafkajs fills the places of the codecs that it lacks with functions that throw.
  }
  return registered.decompress(bytes);
}

async function unsnappy(bytes: Buffer): Promise<Buffer> {
  const { uncompressSync } = await import('snappy');
  const block = (compressed: Buffer): Buffer => uncompressSync(compressed, { asBuffer: true }) as Buffer;
  if (!bytes.subarray(0, XERIAL_MAGIC.length).equals(XERIAL_MAGIC)) return block(bytes);
  const blocks: Buffer[] = [];
  for (let at = XERIAL_HEADER_BYTES; at < bytes.length;) {
    const end = at + 4 + bytes.readUInt32BE(at);
    blocks.push(block(bytes.subarray(at + 4, end)));
    at = end;
  }
  return Buffer.concat(blocks);
}

/**
 * A frame: | magic: u32 | flags: u8 | window: u8 | ( length << 3 | type << 1 | last: u24 | block )* |, if no flag adds
 * a field. Java asks for a window of megabytes for the smallest batch, and fzstd would allocate and shift all of it.
 * No block holds more than 128 KiB, so the window is cut to what the blocks can fill.
 */
async function unzstd(bytes: Buffer): Promise<Buffer> {
  const [CHECKSUM_FLAG, ONE_BYTE_REPEATED] = [0x04, 1];
  if ((bytes[4]! & ~CHECKSUM_FLAG) === 0) {
    let blocks = 0;
    for (let at = 6, header = 0; !(header & 1); blocks++) {
      header = bytes.readUIntLE(at, 3);
      at += 3 + (((header >> 1) & 3) === ONE_BYTE_REPEATED ? 1 : header >> 3);
    }
    // The top five bits are the window's size in KiB, as a power of two.
    bytes[5] = Math.min(bytes[5]!, Math.ceil(Math.log2(128 * blocks)) << 3);
  }
  return Buffer.from((await import('fzstd')).decompress(bytes));
}
