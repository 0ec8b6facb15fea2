import type { Checkpoint, RestoreReport } from 'keygroups';

export function checkpointLine({ id, bytes, bytesUploaded }: Checkpoint, position: string): string {
  return `  checkpoint ${id} at ${position}: uploaded ${size(bytesUploaded)} of its ${size(bytes)}`;
}

export function restoreLine(report: RestoreReport): string {
  const { plan, lazy, keysClipped, keysMerged, bytesDownloaded } = report;
  const { operator, range, shards } = plan;
  const restored = `  "${operator}" restored groups ${`${range.start}-${range.end - 1}:`.padEnd(8)}`;
  if (lazy)
    return `${restored} started after downloading ${size(bytesDownloaded)} of its ${size(plan.bytes)}`;
  return (
    `${restored} opened ${count(shards.filter((shard) => shard.open).length, 'shard')}, ` +
    `clipped ${count(keysClipped, 'key')}, merged ${count(keysMerged, 'key')}, downloaded ${size(bytesDownloaded)}`
  );
}

export function count(amount: number, noun: string): string {
  return `${amount.toLocaleString('en-US')} ${noun}${amount === 1 ? '' : 's'}`;
}

export function size(bytes: number): string {
  if (bytes < 1000) return `${bytes} B`;
  return bytes < 999_500 ? `${Math.round(bytes / 1000)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}
