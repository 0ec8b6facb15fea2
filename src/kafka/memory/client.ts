import { KeyGroupsError } from '../../base/errors.js';
import type { KafkaBatch, KafkaClient, KafkaConnection, KafkaRead } from '../client.js';
import { Bell, within } from '../waiting.js';
import type { MemoryCluster } from './cluster.js';
import { type Group, GroupMember, type MemberOptions } from './group.js';

export interface MemoryClientOptions extends MemberOptions {
  /** Of one read. Default 1,000. */
  readonly maxMessages?: number | undefined;
}

/** How long a read waits for a message. */
const READ_WAIT_MS = 100;

/** A client of a cluster in memory. */
export function memoryClient(cluster: MemoryCluster, options: MemoryClientOptions = {}): KafkaClient {
  return { connect: async () => connect(cluster, options) };
}

function connect(cluster: MemoryCluster, options: MemoryClientOptions): KafkaConnection {
  const member = new GroupMember(options);
  /** One for each read that waits. */
  const reads = new Set<Bell>();
  let group: Group | undefined;
  let closed = false;

  const whileOpen =
    <Request, Reply>(call: (request: Request) => Reply | Promise<Reply>) =>
    async (request: Request): Promise<Reply> => {
      if (closed) throw new KeyGroupsError('CLOSED', 'The connection is closed; make a new one');
      return call(request);
    };

  async function read(request: KafkaRead): Promise<KafkaBatch | undefined> {
    const log = cluster.log(request);
    const readNow = (): KafkaBatch | undefined => log.read(request, options.maxMessages ?? 1000);
    const batch = readNow();
    if (batch?.nextOffset !== request.offset || batch.truncatedAt !== undefined) return batch;
    const wake = new Bell();
    reads.add(wake);
    log.readers.add(wake);
    await within(READ_WAIT_MS, wake.next());
    reads.delete(wake);
    log.readers.delete(wake);
    return readNow();
  }

  return {
    join: whileOpen((request) => (group = cluster.group(request.group)).join(member, request)),
    read: whileOpen(read),
    bounds: whileOpen((at) => cluster.log(at).bounds),
    append: whileOpen(({ records, ...at }) => records.map((record) => cluster.log(at).append(record))[0]!),
    describe: whileOpen(({ topic }) => cluster.describe(topic)),
    partitionCount: whileOpen(({ topic }) => cluster.describe(topic).partitionCount),
    topicId: whileOpen(({ topic }) => cluster.topicId(topic)),
    memberCount: whileOpen((request) => cluster.group(request.group).members.size),
    producer: whileOpen(({ id, partition }) => cluster.producer(id, partition)),
    async close() {
      closed = true;
      for (const wake of reads) wake.ring();
      group?.leave(member);
    },
  };
}
