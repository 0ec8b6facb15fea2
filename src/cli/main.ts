#!/usr/bin/env node
import { constants } from 'node:os';
import { CommanderError } from 'commander';
import { KeyGroupsError, messageOf } from '../base/errors.js';
import { EXIT } from './exit-codes.js';
import { createProgram } from './program.js';
import { Terminal } from './terminal.js';

const stop = new AbortController();
const terminal = new Terminal(stop.signal);
let interrupted: number | undefined;

// The first signal lets the command wind down and remove its files. The second does not wait.
for (const name of ['SIGINT', 'SIGTERM', 'SIGHUP'] as const) {
  process.on(name, () => {
    if (interrupted) process.exit(interrupted);
    interrupted = 128 + constants.signals[name];
    stop.abort();
  });
}
// A reader that has had enough, such as `head`, is no failure. A full disk is.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (!stop.signal.aborted && error.code !== 'EPIPE') {
    terminal.note(`Could not write the output: ${error.message}; send it somewhere else`);
    process.exitCode = EXIT.failed;
  }
  stop.abort();
});
process.stderr.on('error', () => {});

function report(error: unknown): number {
  if (error instanceof CommanderError) return error.exitCode === 0 ? 0 : EXIT.usage; // It has been printed.
  if (!(error instanceof KeyGroupsError)) {
    terminal.note(`Unexpected failure: ${messageOf(error)}; please report it as a bug`);
    return EXIT.failed;
  }
  const hint = ' (`keygroups verify` lists the damage, and --checkpoint chooses another checkpoint)';
  terminal.note(error.code === 'CORRUPT' ? error.message + hint : error.message);
  return error.code === 'CORRUPT' ? EXIT.damaged : error.code === 'INVALID' ? EXIT.usage : EXIT.failed;
}

try {
  await createProgram({ terminal, signal: stop.signal }).parseAsync();
} catch (error) {
  if (!stop.signal.aborted) process.exitCode = report(error);
}
terminal.clearProgress();
// Output that nobody is reading would keep the process alive.
if (stop.signal.aborted) process.exit(interrupted ?? process.exitCode);
