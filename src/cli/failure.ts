import { CommanderError } from 'commander';
import { KeyGroupsError, messageOf } from '../base/errors.js';
import { EXIT } from './exit-codes.js';
import type { Terminal } from './terminal.js';

/** Says what went wrong, in one line, and sets the exit code. */
export function reportFailure(terminal: Terminal, error: unknown, prefix = ''): void {
  if (error instanceof CommanderError) {
    terminal.fail(error.exitCode === 0 ? 0 : EXIT.usage); // It has been printed.
  } else if (error instanceof KeyGroupsError) {
    const { code } = error;
    terminal.note(prefix + error.message + hintFor(error));
    terminal.fail(code === 'CORRUPT' ? EXIT.damaged : code === 'INVALID' ? EXIT.usage : EXIT.failed);
  } else {
    terminal.note(`${prefix}Unexpected failure: ${messageOf(error)}; please report it as a bug`);
    terminal.fail(EXIT.failed);
  }
}

/** The library's remedies name its options, so these add the command's. */
function hintFor({ code, snapshotId }: KeyGroupsError): string {
  if (code === 'CORRUPT')
    return ' (`keygroups verify` lists the damage, and --checkpoint chooses another checkpoint)';
  return snapshotId === undefined ? '' : ` (--checkpoint ${snapshotId} chooses that snapshot)`;
}
