#!/usr/bin/env node
import { constants } from 'node:os';
import { EXIT, Terminal } from './terminal.js';
import { run } from './program.js';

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

await run(process.argv.slice(2), terminal);
process.exitCode ??= terminal.exitCode;
// Output that nobody is reading would keep the process alive.
if (stop.signal.aborted) process.exit(interrupted ?? process.exitCode);
