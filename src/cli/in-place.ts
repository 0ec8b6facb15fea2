// The care that `set`, `delete` and `compact` share. They commit to the job's own store.
import { Option } from 'commander';
import { invalid } from '../base/errors.js';
import type { CheckpointRecord } from '../format/checkpoint.js';
import type { PlacedSource } from './locate.js';
import type { Terminal } from './terminal.js';

export function forceOption(): Option {
  return new Option('--force', 'go ahead, and fence any running job');
}

export function assertForced(command: string, location: string, options: { force?: boolean }): void {
  if (!options.force)
    throw invalid(
      `${command} would fence any job that is running on ${location}; stop the job and pass --force`,
    );
}

export function assertChangeable({ store, checkpoint, changelogs }: PlacedSource): void {
  if (checkpoint.snapshotId === undefined || changelogs?.length) return;
  throw invalid(
    `The latest checkpoint in ${store.location} is light, so part of its state is only in a changelog; ` +
      'name that with --changelog, or run the job and stop it on a snapshot',
  );
}

export function noteUnlogged(
  terminal: Terminal,
  { store, checkpoint }: PlacedSource,
  now: CheckpointRecord,
): void {
  const hasLost = checkpoint.handles.some(
    ({ changelog }, at) => changelog?.complete && !now.handles[at]!.changelog?.complete,
  );
  if (hasLost) {
    terminal.note(
      `The change is not in the changelog, which can no longer rebuild ${store.location} by itself; --changelog avoids that`,
    );
  }
}
