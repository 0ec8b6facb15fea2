// `npm run example:orders` runs join.ts in two processes, beside a broker of its own, and mistreats all three.
// At the end, every order must have exactly one result, and the right one.
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import kafkajs from 'kafkajs';
import { kafkajsClient, repartition } from 'keygroups/kafka';
import { Member } from './member.js';
import { Shop } from './shop.js';
import { GROUP, INPUTS, isCaughtUp, readResults, until, withAdmin } from './topics.js';

const { KEYGROUPS_TEST_KAFKA: broker, KEYGROUPS_TEST_KAFKA_KEEPER: keeper } = process.env;
if (!broker || !keeper) {
  console.error('This needs a broker that it may kill; start it with `npm run example:orders`');
  process.exit(2);
}
const root = mkdtempSync(join(tmpdir(), 'keygroups-orders-'));
process.once('exit', () => rmSync(root, { recursive: true, force: true, maxRetries: 5 }));
for (const name of ['SIGINT', 'SIGTERM']) process.once(name, () => process.exit(1));

const kafka = new kafkajs.Kafka({ brokers: [broker], logLevel: 0, connectionTimeout: 30_000 });
const shop = new Shop(kafka);
// One member of each pair commits through a changelog, so both ways are mistreated, and partitions move between them.
const startMember = (store: string, name: string) =>
  new Member(broker, join(root, store), join(root, name), 'bd'.includes(name) ? ['--changelog'] : []);
const caughtUp = (members: number) => until('the job has caught up', () => isCaughtUp(kafka, members));

/** Leaves the members in the middle of some work. */
async function sellThen(what: string): Promise<void> {
  await shop.sell(1000);
  await sleep(Math.random() * 700);
  console.log(`${String(shop.expected.size).padStart(6)} orders: ${what}`);
}

await withAdmin(kafka, (admin) => {
  const inputs = INPUTS.map((topic) => ({ topic, numPartitions: 4 }));
  return admin.createTopics({
    topics: [...inputs, { topic: 'results', numPartitions: 1 }],
    waitForLeaders: false,
  });
});
await until('the topics exist', () => readResults(kafka).then(() => true));
await sellThen('starting two members');
let [a, b] = [startMember('4', 'a'), startMember('4', 'b')];
await caughtUp(2);

await sellThen('killing one member');
await a.end('SIGKILL');
await shop.sell(1000);
a = startMember('4', 'a');
await caughtUp(2);

await sellThen('killing both, and starting them on empty disks');
await Promise.all([a.end('SIGKILL'), b.end('SIGKILL')]);
await shop.sell(2000);
[a, b] = [startMember('4', 'c'), startMember('4', 'd')];
await caughtUp(2);

await sellThen('pausing one member until the other has taken over');
a.signal('SIGSTOP');
await shop.sell(1000);
await caughtUp(1);
a.signal('SIGCONT');
await caughtUp(2);

await sellThen('killing the broker');
process.kill(Number(keeper), 'SIGUSR1');
await sleep(1000);
await caughtUp(2);

await sellThen('growing from 4 to 6 partitions, with orders waiting for their payments');
await caughtUp(2);
await Promise.all([a.end('SIGTERM'), b.end('SIGTERM')]);
await withAdmin(kafka, async (admin) => {
  const topics = [...INPUTS, `${GROUP}-changelog`];
  await admin.createPartitions({ topicPartitions: topics.map((topic) => ({ topic, count: 6 })) });
  for (const topic of topics)
    await until(`${topic} has grown`, async () => (await admin.fetchTopicOffsets(topic)).length === 6);
});
await repartition({
  client: kafkajsClient(kafka),
  group: GROUP,
  topics: INPUTS,
  store: join(root, '4'),
  to: { store: join(root, '6') },
});
[a, b] = [startMember('6', 'c'), startMember('6', 'd')];

await sellThen('closing the shop');
await shop.close();
await caughtUp(2);
await until('every order has a result', async () => (await readResults(kafka)).size >= shop.expected.size);
await Promise.all([a.end('SIGTERM'), b.end('SIGTERM')]);

const results = await readResults(kafka);
const wrong = [...shop.expected].filter(([id, result]) => results.get(id)?.join() !== result);
for (const [id, result] of wrong.slice(0, 10))
  console.log(`${id} is ${result}, but has ${results.get(id)?.join()}`);
const all = [...results.values()].flat();
const paid = all.filter((result) => result === 'paid').length;
console.log(
  `${shop.expected.size} orders, ${all.length} results: ${paid} paid, ${all.length - paid} unpaid, ${wrong.length} wrong`,
);
process.exitCode = wrong.length === 0 && all.length === shop.expected.size ? 0 : 1;
