import type { Assigner, PartitionAssigner } from 'kafkajs';
import { foreign, KeyGroupsError } from '../../base/errors.js';
import type { Assignor } from '../protocol/assignor.js';
import type { Internals } from './internals.js';

/** Runs a user's kafkajs assigners. They read metadata from kafkajs's own cluster, so it is connected for them. */
export function usersAssignor(
  factories: readonly PartitionAssigner[],
  { cluster, logger }: Internals,
): Assignor {
  let assigners: Assigner[] = [];
  const learn = async (topic: string): Promise<void> => {
    await cluster.connect();
    await cluster.addTargetTopic(topic);
    await cluster.refreshMetadata();
    // Assigners deal partitions out in the order of this array, and a broker's order is arbitrary.
    cluster.findTopicPartitionMetadata(topic).sort((a, b) => a.partitionId - b.partitionId);
  };
  const assignor: Assignor = {
    async protocols({ group, topics, subscription }) {
      if (topics.length > 1 || subscription.advertise !== undefined) {
        const message =
          "Several topics and advertise need keygroups' own assignment; leave out partitionAssigners";
        throw new KeyGroupsError('UNSUPPORTED', message);
      }
      await learn(topics[0]!);
      assigners = factories.map((create) => create({ cluster, groupId: group, logger }));
      return assigners.map((assigner) => assigner.protocol({ topics: [...topics] }));
    },
    async assign({ protocol, topics, members }) {
      await learn(topics[0]!);
      const assignments = await assigners
        .find(({ name }) => name === protocol)!
        .assign({
          members: members.map(({ memberId, bytes }) => ({ memberId, memberMetadata: bytes })),
          topics: [...topics],
        });
      return assignments.map(({ memberId, memberAssignment }) => ({ memberId, bytes: memberAssignment }));
    },
  };
  const notOurs = (error: unknown): Promise<never> => Promise.reject(foreign(error));
  return {
    protocols: (request) => assignor.protocols(request).catch(notOurs),
    assign: (request) => assignor.assign(request).catch(notOurs),
    close: () => cluster.disconnect(),
  };
}
