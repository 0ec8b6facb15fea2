import { setImmediate } from 'node:timers/promises';
import { untilAborted } from '../base/abort.js';
import { formatBytes, jsonText, printable } from './format.js';

const REDRAW_MS = 100;
const BAR_COLUMNS = 20;
const CLEAR_LINE = '\r\x1b[K';

export type Streams = Pick<NodeJS.Process, 'stdin' | 'stdout' | 'stderr'>;

/** Results go to stdout; notes, errors and progress go to stderr. */
export class Terminal {
  readonly streams: Streams;
  exitCode = 0;
  readonly #signal: AbortSignal;
  /** When the progress bar that is on the screen was drawn. */
  #drawnAt: number | undefined;

  constructor(signal: AbortSignal, streams: Streams = process) {
    this.streams = streams;
    this.#signal = signal;
  }

  /** Writes text that is already escaped, and resolves when the reader can take more. */
  async write(text: string): Promise<void> {
    this.#signal.throwIfAborted();
    if (this.streams.stdout.isTTY) this.clearProgress();
    await untilAborted(new Promise((resolve) => this.streams.stdout.write(text, resolve)), this.#signal);
    await setImmediate(); // Writes to a file are synchronous, and would never let a signal be heard.
    this.#signal.throwIfAborted();
  }

  lines(lines: readonly string[]): Promise<void> {
    this.clearProgress();
    return this.write(lines.map((line) => `${printable(line)}\n`).join(''));
  }

  json(result: unknown): Promise<void> {
    this.clearProgress();
    return this.write(`${jsonText(result)}\n`);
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

  /** Draws a bar, or without a total a count, if stderr is a terminal. */
  progress(label: string, doneBytes: number, totalBytes: number | undefined): void {
    if (!this.streams.stderr.isTTY || process.env.TERM === 'dumb') return;
    const now = performance.now();
    if (this.#drawnAt !== undefined && now - this.#drawnAt < REDRAW_MS) return;
    this.#drawnAt = now;
    const fraction = totalBytes ? Math.min(1, doneBytes / totalBytes) : 1;
    const bar = '█'.repeat(Math.round(fraction * BAR_COLUMNS)).padEnd(BAR_COLUMNS, '░');
    const line =
      totalBytes === undefined
        ? `${label} ${formatBytes(doneBytes)}`
        : `${label} ${bar} ${Math.floor(100 * fraction)}% of ${formatBytes(totalBytes)}`;
    this.streams.stderr.write(CLEAR_LINE + line.slice(0, (this.streams.stderr.columns || 80) - 1));
  }

  clearProgress(): void {
    if (this.#drawnAt !== undefined) this.streams.stderr.write(CLEAR_LINE);
    this.#drawnAt = undefined;
  }
}
