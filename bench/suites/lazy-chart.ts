import { formatNumber } from '../table.js';
import { BUCKET_MS } from './lazy-trials.js';

const [LEFT, TOP, WIDTH, HEIGHT] = [80, 62, 690, 240];
const COLOURS = { eager: '#8c959f', lazy: '#2f7fc1' };

/** An SVG of records per second over time. The scale is logarithmic, or a lazy start would look like none. */
export function drawTimelines(
  timelines: Record<keyof typeof COLOURS, readonly number[]>,
  title: string,
): string {
  const perSecond = (records: number): number => (1000 * records) / BUCKET_MS;
  const seconds = (timelines.lazy.length * BUCKET_MS) / 1000;
  const top = Math.max(3, Math.ceil(Math.log10(perSecond(Math.max(...timelines.eager, ...timelines.lazy)))));
  const x = (second: number): number => Math.round(LEFT + (WIDTH * second) / seconds);
  // The baseline, where 10 would be, stands for none.
  const y = (rate: number): number =>
    Math.round(TOP + HEIGHT * (1 - (Math.log10(Math.max(10, rate)) - 1) / (top - 1)));
  const rates = [0, ...Array.from({ length: top - 1 }, (_, index) => 10 ** (index + 2))];
  const step = Math.ceil(seconds / 12);
  const ticks = Array.from({ length: Math.floor(seconds / step) + 1 }, (_, index) => index * step);
  const lines = Object.entries(COLOURS).flatMap(([name, colour], index) => {
    const path = timelines[name as keyof typeof COLOURS]
      .map((records, bucket) => `V${y(perSecond(records))}H${x(((bucket + 1) * BUCKET_MS) / 1000)}`)
      .join('');
    const legend = `x="${LEFT + WIDTH - 60 * index}" y="44" text-anchor="end" font-weight="bold"`;
    return [
      `<path d="M${x(0)} ${y(0)}${path}" fill="none" stroke="${colour}" stroke-width="2"/>`,
      `<text ${legend} fill="${colour}">${name}</text>`,
    ];
  });
  const [width, height] = [LEFT + WIDTH + 30, TOP + HEIGHT + 32];
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${width}" height="${height}" viewBox="0 0 ${width} ${height}" font-family="sans-serif" font-size="13">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    `<text x="16" y="24" font-size="15" font-weight="bold">${title}</text>`,
    '<text x="16" y="44">Records handled per second from the start of the restore, on a logarithmic scale.</text>',
    ...rates.flatMap((rate) => [
      `<path d="M${LEFT} ${y(rate)}h${WIDTH}" stroke="#e1e4e8"/>`,
      `<text x="${LEFT - 8}" y="${y(rate) + 4}" text-anchor="end">${formatNumber(rate)}</text>`,
    ]),
    ...ticks.map(
      (second) => `<text x="${x(second)}" y="${TOP + HEIGHT + 20}" text-anchor="middle">${second} s</text>`,
    ),
    ...lines,
    '</svg>\n',
  ].join('\n');
}
