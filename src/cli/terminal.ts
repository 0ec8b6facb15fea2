import { setImmediate } from 'node:timers/promises';
import { untilAborted } from '../base/abort.js';
import { formatBytes, jsonText, printable } from './format.js';

const REDRAW_MS = 100;
const BAR_COLUMNS = 20;
const CLEAR_LINE = '\r\x1b[K';

/** Results go to stdout; notes, errors and progress go to stderr. */
export class Terminal {
  readonly #signal: AbortSignal;
  /** When the progress bar that is on the screen was drawn. */
  #drawnAt: number | undefined;

  constructor(signal: AbortSignal) {
    this.#signal = signal;
  }

  /** Writes text that is already escaped, and resolves when the reader can take more. */
  async write(text: string): Promise<void> {
    this.#signal.throwIfAborted();
    if (process.stdout.isTTY) this.clearProgress();
    await untilAborted(new Promise((resolve) => process.stdout.write(text, resolve)), this.#signal);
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
    process.stderr.write(`keygroups: ${printable(message)}\n`);
  }

  /** Draws a bar, or without a total a count, if stderr is a terminal. */
  progress(label: string, doneBytes: number, totalBytes: number | undefined): void {
    if (!process.stderr.isTTY || process.env.TERM === 'dumb') return;
    const now = performance.now();
    if (this.#drawnAt !== undefined && now - this.#drawnAt < REDRAW_MS) return;
    this.#drawnAt = now;
    const fraction = totalBytes ? Math.min(1, doneBytes / totalBytes) : 1;
    const bar = '█'.repeat(Math.round(fraction * BAR_COLUMNS)).padEnd(BAR_COLUMNS, '░');
    const line =
      totalBytes === undefined
        ? `${label} ${formatBytes(doneBytes)}`
        : `${label} ${bar} ${Math.floor(100 * fraction)}% of ${formatBytes(totalBytes)}`;
    process.stderr.write(CLEAR_LINE + line.slice(0, (process.stderr.columns || 80) - 1));
  }

  clearProgress(): void {
    if (this.#drawnAt !== undefined) process.stderr.write(CLEAR_LINE);
    this.#drawnAt = undefined;
  }
}
