import type { Assignment, Checkpoint, RestoreReport } from 'keygroups';

export function checkpointLine({ id, bytes, bytesUploaded }: Checkpoint, position: string): string {
  return `  checkpoint ${id} at ${position}: uploaded ${size(bytesUploaded)} of its ${size(bytes)}`;
}

export function restoreLine({ plan, lazy, bytesDownloaded, bytesReused }: RestoreReport): string {
  const groups = plan.ranges.map(({ start, end }) => `${start}-${end - 1}`).join(', ');
  const restored = `  "${plan.operator}" restored groups ${groups}:`;
  if (lazy)
    return `${restored} started after downloading ${size(bytesDownloaded)} of its ${size(plan.bytes)}`;
  return `${restored} found ${size(bytesReused)} on its disk, downloaded ${size(bytesDownloaded)}`;
}

export function moveLine(
  before: Assignment,
  after: Assignment,
  { recordsSent, recordsHeld }: { recordsSent: number; recordsHeld: number },
): string {
  const moved = after.filter((owner, group) => owner !== before[group]).length;
  return (
    `  rescaled in place from ${new Set(before).size} to ${new Set(after).size}: ${moved} of ${after.length} groups moved; ` +
    `${count(recordsHeld, 'record')} waited for them, while ${recordsSent.toLocaleString('en-US')} went on`
  );
}

export function count(amount: number, noun: string): string {
  return `${amount.toLocaleString('en-US')} ${noun}${amount === 1 ? '' : 's'}`;
}

export function size(bytes: number): string {
  if (bytes < 1000) return `${bytes} B`;
  return bytes < 999_500 ? `${Math.round(bytes / 1000)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}
