// Serves a consumer's probes and metrics. /live answers while the process does, /ready once its partitions run, and
// /metrics is for Prometheus. Set LISTEN_ON to 0.0.0.0 to reach them from other machines.
import { createServer, type Server } from 'node:http';
import type { Consumer, PartitionStatus } from 'keygroups/kafka';

const METRICS: Record<string, (partition: PartitionStatus) => number> = {
  running: ({ phase }) => Number(phase === 'running'),
  lag: ({ lag }) => lag,
  last_progress_timestamp_seconds: ({ lastProgressAt }) => lastProgressAt / 1000,
  handled_total: ({ handled }) => handled,
  passed_over_total: ({ passedOver }) => passedOver,
  waiting_output_batches: ({ waitingOutput }) => waitingOutput,
};

export function serveStatus(consumer: Pick<Consumer, 'status'>, port: number): Server {
  return createServer(({ url }, response) => {
    const { ready, partitions } = consumer.status();
    if (url === '/live') return void response.end();
    if (url === '/ready') return void response.writeHead(ready ? 200 : 503).end();
    if (url !== '/metrics') return void response.writeHead(404).end();
    const lines = Object.entries(METRICS).flatMap(([name, valueOf]) =>
      partitions.map((one) => `keygroups_partition_${name}{partition="${one.partition}"} ${valueOf(one)}\n`),
    );
    response.writeHead(200, { 'content-type': 'text/plain; version=0.0.4' }).end(lines.join(''));
  }).listen(port, process.env.LISTEN_ON ?? '127.0.0.1');
}
