/** How often each kind of thing happened. */
export type Counts = Record<string, number>;

/** What happened in a history, and what went wrong. */
export class Journal {
  /** Of the current schedule. */
  readonly trace: string[] = [];
  readonly violations: unknown[] = [];
  readonly #counts: Counts;

  constructor(counts: Counts) {
    this.#counts = counts;
  }

  get clean(): boolean {
    return this.violations.length === 0;
  }

  note(event: string, detail: string | number = ''): void {
    this.#counts[event] = (this.#counts[event] ?? 0) + 1;
    this.trace.push(`  ${event} ${detail}`);
  }
}
