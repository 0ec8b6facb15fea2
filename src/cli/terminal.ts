// What the command prints: results, notes, failures and progress, and the text that they are made of.
import { setImmediate } from 'node:timers/promises';
import { CommanderError } from 'commander';
import { untilAborted } from '../base/abort.js';
import { KeyGroupsError, messageOf } from '../base/errors.js';

/** Scripts rely on these; docs/cli.md lists them. */
export const EXIT = { failed: 1, usage: 2, damaged: 3, noValue: 4 } as const;

const WRITE_CHARS = 64 * 1024;
const REDRAW_MS = 100;
const BAR_COLUMNS = 20;
const CLEAR_LINE = '\r\x1b[K';

export type Streams = Pick<NodeJS.Process, 'stdin' | 'stdout' | 'stderr'>;

/** What a command has to say: for scripts, for people, and on stderr. */
export interface Report {
  readonly json: unknown;
  readonly lines: readonly string[];
  readonly note?: string | undefined;
}

/** Results go to stdout; notes, errors and progress go to stderr. */
export class Terminal {
  readonly streams: Streams;
  exitCode = 0;
  /** Whether anything has gone to stdout. */
  hasWritten = false;
  /** Aborted by Ctrl-C, and when stdout is closed. */
  readonly signal: AbortSignal;
  /** When the progress bar that is on the screen was drawn. */
  #drawnAt: number | undefined;

  constructor(signal: AbortSignal, streams: Streams = process) {
    this.streams = streams;
    this.signal = signal;
  }

  /** Writes text that is already escaped, at the reader's pace. Resolves to whether there was any. */
  async write(pieces: Iterable<string>): Promise<boolean> {
    let [text, hasAny] = ['', false];
    for (const piece of pieces) {
      hasAny = true;
      text += piece;
      // Most writes end with a line, so that what an interrupted command leaves is whole lines.
      if (text.length < WRITE_CHARS || (text.length < 2 * WRITE_CHARS && !piece.endsWith('\n'))) continue;
      await this.#flush(text);
      text = '';
    }
    if (text) await this.#flush(text);
    return hasAny;
  }

  async #flush(text: string): Promise<void> {
    this.signal.throwIfAborted();
    if (this.streams.stdout.isTTY) this.clearProgress();
    this.hasWritten = true;
    await untilAborted(new Promise((resolve) => this.streams.stdout.write(text, resolve)), this.signal);
    await setImmediate(); // Writes to a file are synchronous, and would never let a signal be heard.
    this.signal.throwIfAborted();
  }

  async print({ json, lines, note }: Report, options: { json?: boolean }): Promise<void> {
    this.clearProgress();
    await this.write((options.json ? [JSON.stringify(json)] : lines).map((line) => `${printable(line)}\n`));
    if (note) this.note(note);
  }

  /** Always one line. */
  note(message: string): void {
    this.clearProgress();
    this.streams.stderr.write(`keygroups: ${printable(message)}\n`);
  }

  /** Sets the exit code. Where partitions fail in different ways, the highest code stands. */
  fail(exitCode: number): void {
    this.exitCode = Math.max(this.exitCode, exitCode);
  }

  /** Returns what adds bytes to a bar, or without a total to a count. They are drawn if stderr is a terminal. */
  progress(label: string, totalBytes: number | undefined): (bytes: number) => void {
    let doneBytes = 0;
    return (bytes) => this.#draw(label, (doneBytes += bytes), totalBytes);
  }

  #draw(label: string, doneBytes: number, totalBytes: number | undefined): void {
    if (!this.streams.stderr.isTTY || process.env.TERM === 'dumb') return;
    const now = performance.now();
    if (this.#drawnAt !== undefined && now - this.#drawnAt < REDRAW_MS) return;
    this.#drawnAt = now;
    const fraction = totalBytes ? Math.min(1, doneBytes / totalBytes) : 0;
    const bar = '█'.repeat(Math.round(fraction * BAR_COLUMNS)).padEnd(BAR_COLUMNS, '░');
    const line = totalBytes
      ? `${label} ${bar} ${Math.floor(100 * fraction)}% of ${formatBytes(totalBytes)}`
      : `${label} ${formatBytes(doneBytes)}`;
    this.streams.stderr.write(CLEAR_LINE + line.slice(0, (this.streams.stderr.columns || 80) - 1));
  }

  clearProgress(): void {
    if (this.#drawnAt !== undefined) this.streams.stderr.write(CLEAR_LINE);
    this.#drawnAt = undefined;
  }
}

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

// Text for people and for scripts. Nothing here does I/O.

/** What moves the cursor, starts an escape sequence, breaks a line or reverses the text. */
const UNPRINTABLE = /[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu;
const UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB'];

function printable(text: string): string {
  if (!/[^ -~]/.test(text)) return text; // Most text is plain ASCII, and this test is much quicker.
  return text.replace(UNPRINTABLE, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, '0')}`);
}

/** JSON on one line. It also escapes the control characters that JSON lets through. */
export function jsonText(value: unknown): string {
  return printable(JSON.stringify(value));
}

export function formatBytes(bytes: number): string {
  let unit = 0;
  while (unit < UNITS.length - 1 && bytes >= 1024 ** (unit + 1)) unit++;
  return unit === 0 ? `${bytes} B` : `${(bytes / 1024 ** unit).toFixed(1)} ${UNITS[unit]}`;
}

export function formatTime(ms: number): string {
  return (new Date(ms).toJSON() as string | null)?.replace(/\.\d+Z$/, 'Z') ?? String(ms);
}

export function count(amount: number, noun: string): string {
  return `${amount} ${noun}${amount === 1 ? '' : 's'}`;
}

/** Lines whose columns line up. The columns at the indexes in `right` are aligned to the right. */
export function table(rows: readonly (readonly string[])[], right: readonly number[] = []): string[] {
  const cells = rows.map((row) => row.map(printable));
  const widths: number[] = [];
  for (const row of cells) row.forEach((cell, at) => (widths[at] = Math.max(widths[at] ?? 0, cell.length)));
  const pad = (cell: string, at: number): string =>
    right.includes(at) ? cell.padStart(widths[at]!) : cell.padEnd(widths[at]!);
  return cells.map((row) => row.map(pad).join('  ').trimEnd());
}

export function indent(lines: readonly string[]): string[] {
  return lines.map((line) => line && `  ${line}`);
}
