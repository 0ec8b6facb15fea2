/** One result. Keys are column headings. */
export type Row = Record<string, string | number>;

/** Three significant digits at least. */
export function formatNumber(value: number): string {
  if (!Number.isFinite(value)) return '';
  const digits = Math.abs(value) >= 100 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString('en-US', digits);
}

/** The headings and the rows as text, with each column padded to one width. */
function padded(rows: readonly Row[], isRightAligned: (heading: string) => boolean): string[][] {
  const headings = Object.keys(rows[0] ?? {});
  const show = (cell: string | number = ''): string => (typeof cell === 'number' ? formatNumber(cell) : cell);
  const lines = [headings, ...rows.map((row) => headings.map((heading) => show(row[heading])))];
  const widths = headings.map((_, column) => Math.max(3, ...lines.map((line) => line[column]!.length)));
  return lines.map((line) =>
    line.map((cell, at) =>
      isRightAligned(headings[at]!) ? cell.padStart(widths[at]!) : cell.padEnd(widths[at]!),
    ),
  );
}

export function markdownTable(rows: readonly Row[]): string {
  const lines = padded(rows, () => false);
  const rule = lines[0]!.map((heading) => '-'.repeat(heading.length));
  return lines
    .toSpliced(1, 0, rule)
    .map((line) => `| ${line.join(' | ')} |`)
    .join('\n');
}

/** For a terminal. Columns that start with a number are aligned right. */
export function plainTable(rows: readonly Row[]): string {
  return padded(rows, (heading) => typeof rows[0]![heading] === 'number')
    .map((line) => line.join('  ').trimEnd())
    .join('\n');
}
