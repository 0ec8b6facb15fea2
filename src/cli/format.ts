// Text for people and for scripts. Nothing here does I/O.

/** What moves the cursor, starts an escape sequence, breaks a line or reverses the text. */
const UNPRINTABLE = /[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu;
const UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB'];

export function printable(text: string): string {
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
  return lines.map((line) => `  ${line}`);
}
