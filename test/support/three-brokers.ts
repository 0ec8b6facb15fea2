// Three real brokers on loopback, to kill, pause and restart. Node 1 is also the only controller, so it stays up.
import { type ChildProcess, execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';

const run = promisify(execFile);
const NODES = [1, 2, 3] as const;
export type NodeId = (typeof NODES)[number];
export type ThreeBrokers = Awaited<ReturnType<typeof startThreeBrokers>>;

/** The user `ada` logs in with this, by SASL PLAIN. */
export const PASSWORD = 'lovelace';

async function freePorts(count: number): Promise<number[]> {
  const servers = Array.from({ length: count }, () => createServer().listen(0, '127.0.0.1'));
  await Promise.all(servers.map((server) => once(server, 'listening')));
  const ports = servers.map((server) => (server.address() as AddressInfo).port);
  await Promise.all(servers.map((server) => once(server.close(), 'close')));
  return ports;
}

/** Node 1 also has a SASL listener. It advertises `saslProxyPort` for it, where a test forwards to `saslPort`. */
export async function startThreeBrokers() {
  const jars = (await run(fileURLToPath(new URL('../../scripts/kafka/jars', import.meta.url)))).stdout.trim();
  const dir = await mkdtemp(join(tmpdir(), 'keygroups-brokers-'));
  const [controllerPort, saslPort, saslProxyPort, ...ports] = (await freePorts(6)) as [
    number,
    number,
    number,
  ];
  // All nodes reach the controller through this. The client id of a request ends with its sender's node id.
  const linksOfThird = new Set<Socket>();
  let isCutOff = false;
  const controllerProxy = createServer((socket) => {
    socket
      .on('error', () => {})
      .once('data', (request: Buffer) => {
        if (request.toString('latin1', 14, 14 + request.readInt16BE(12)).endsWith('3')) {
          if (isCutOff) return void socket.destroy();
          linksOfThird.add(socket);
        }
        const controller = connect(controllerPort, '127.0.0.1');
        controller.write(request);
        pipeline(socket, controller, socket, () => linksOfThird.delete(socket));
      });
  }).listen(0, '127.0.0.1');
  await once(controllerProxy, 'listening');
  const proxyPort = (controllerProxy.address() as AddressInfo).port;
  /** While it is cut off from the controller, node 3 goes on answering clients from what it last knew. */
  const cutOffThird = (cut: boolean) => {
    isCutOff = cut;
    if (cut) for (const link of linksOfThird) link.destroy();
  };
  const addressOf = (node: NodeId) => `127.0.0.1:${ports.at(node - 1)}`;
  const logsOf = (node: NodeId) => join(dir, `logs-${node}`);
  const configOf = (node: NodeId) => join(dir, `${node}.properties`);
  const java = [
    ...'-Xms64m -Xmx256m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData'.split(' '),
    '-Djava.net.preferIPv4Stack=true',
    '-Dorg.slf4j.simpleLogger.defaultLogLevel=error',
    '-Dorg.slf4j.simpleLogger.log.kafka.server.KafkaRaftServer=info',
    '-cp',
    `${jars}/*`,
  ];
  const properties = (node: NodeId) => `
    node.id=${node}
    process.roles=${node === 1 ? 'broker,controller' : 'broker'}
    controller.quorum.voters=1@127.0.0.1:${proxyPort}
    controller.listener.names=CONTROLLER
    listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,LOGIN:SASL_PLAINTEXT
    listeners=PLAINTEXT://${addressOf(node)}${node === 1 ? `,CONTROLLER://127.0.0.1:${controllerPort},LOGIN://127.0.0.1:${saslPort}` : ''}
    advertised.listeners=PLAINTEXT://${addressOf(node)}${node === 1 ? `,CONTROLLER://127.0.0.1:${proxyPort},LOGIN://127.0.0.1:${saslProxyPort}` : ''}
    sasl.enabled.mechanisms=PLAIN
    listener.name.login.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_ada="${PASSWORD}";
    listener.name.login.plain.connections.max.reauth.ms=3000
    log.dirs=${logsOf(node)}
    auto.create.topics.enable=false
    auto.leader.rebalance.enable=false
    num.network.threads=1
    num.io.threads=2
    background.threads=2
    log.cleaner.dedupe.buffer.size=2097152
    log.cleaner.backoff.ms=200
    offsets.topic.num.partitions=3
    transaction.state.log.num.partitions=3
    transaction.state.log.min.isr=1
    group.initial.rebalance.delay.ms=0
    broker.heartbeat.interval.ms=500
    broker.session.timeout.ms=5000
    unclean.leader.election.interval.ms=500`;

  const running = new Map<NodeId, ChildProcess>();
  const start = (node: NodeId) =>
    new Promise<void>((resolve, reject) => {
      const child = spawn('java', [...java, 'kafka.Kafka', configOf(node)], {
        stdio: ['ignore', 'ignore', 'pipe'],
      });
      running.set(node, child);
      let log = '';
      child.stderr.on('data', (text: Buffer) => {
        log = log.slice(-4000) + String(text);
        if (log.includes('Kafka Server started')) resolve();
      });
      child.once('error', reject).once('exit', () => reject(new Error(`Broker ${node} stopped:\n${log}`)));
    });
  const kill = async (node: NodeId) => {
    const child = running.get(node);
    running.delete(node);
    if (child?.kill('SIGKILL')) await once(child, 'exit');
  };
  const stop = async () => {
    await Promise.all(NODES.map(kill));
    controllerProxy.close();
    await rm(dir, { recursive: true, force: true });
  };

  const formatAndStart = async (node: NodeId) => {
    await writeFile(configOf(node), properties(node));
    const format = ['format', '--cluster-id', 'a2V5Z3JvdXBzLXRlc3RzIQ', '--config', configOf(node)];
    await run('java', [...java, 'kafka.tools.StorageTool', ...format]);
    await start(node);
  };
  const starting = NODES.map(formatAndStart);
  await Promise.all(starting).catch(async (error: unknown) => {
    await stop();
    await Promise.allSettled(starting);
    await stop();
    throw error;
  });
  const signal = (node: NodeId, name: 'SIGSTOP' | 'SIGCONT') => void running.get(node)!.kill(name);
  return { addressOf, logsOf, saslPort, saslProxyPort, start, kill, signal, cutOffThird, stop };
}
