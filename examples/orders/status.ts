// Serves a consumer's probes and metrics. /live answers while the process does, /ready once its partitions run, and
// /metrics is for Prometheus, with alerts.yml. Set LISTEN_ON to 0.0.0.0 to reach them from other machines.
import { createServer, type Server } from 'node:http';
import type { Consumer, ConsumerStatus, PartitionStatus } from 'keygroups/kafka';

const METRICS: Record<string, (partition: PartitionStatus) => number> = {
  running: ({ phase }) => Number(phase === 'running' || phase === 'leaving'),
  lag: ({ lag }) => lag,
  last_progress_timestamp_seconds: ({ lastProgressAt }) => lastProgressAt / 1000,
  last_commit_timestamp_seconds: ({ lastCommitAt = 0 }) => lastCommitAt / 1000,
  handled_total: ({ handled }) => handled,
  passed_over_total: ({ passedOver }) => passedOver,
  waiting_output_batches: ({ waitingOutput }) => waitingOutput,
  table_bytes: ({ stats }) => stats?.tableBytes ?? 0,
};

function metricsOf({ ready, partitions }: ConsumerStatus): string {
  // One that is warming still runs on another member, which reports it.
  const owned = partitions.filter(({ phase }) => phase !== 'warming');
  const lines = Object.entries(METRICS).flatMap(([name, valueOf]) =>
    owned.map((one) => `keygroups_partition_${name}{partition="${one.partition}"} ${valueOf(one)}`),
  );
  const warming = partitions.length - owned.length;
  return [`keygroups_ready ${Number(ready)}`, `keygroups_warming_partitions ${warming}`, ...lines, ''].join(
    '\n',
  );
}

export function serveStatus(consumer: Pick<Consumer, 'status'>, port: number): Server {
  return createServer(({ url }, response) => {
    if (url === '/live') return void response.end();
    if (url === '/ready') return void response.writeHead(consumer.status().ready ? 200 : 503).end();
    if (url !== '/metrics') return void response.writeHead(404).end();
    response
      .writeHead(200, { 'content-type': 'text/plain; version=0.0.4' })
      .end(metricsOf(consumer.status()));
  }).listen(port, process.env.LISTEN_ON ?? '127.0.0.1');
}
