import type { Ratio } from './flink-ratios.js';

const LABELS_WIDTH = 290;
const BARS_WIDTH = 440;
const ROW_HEIGHT = 34;
const BAR_HEIGHT = 13;
const TOP = 84;
/** A longer bar is cut off, so that one bad ratio does not flatten the rest. Its figure is still written. */
const WIDEST = 2;
const PEERS = [
  { peer: 'rocksdb', name: "over Flink's RocksDB backend", colour: '#2f7fc1' },
  { peer: 'forst', name: "over Flink's ForSt backend", colour: '#d9822b' },
] as const;

const x = (cost: number): number => Math.round(LABELS_WIDTH + BARS_WIDTH * Math.min(1, cost / WIDEST));

/** An SVG with a bar for each measure and peer. A bar is our cost over the peer's, so shorter is always better. */
export function drawChart(ratios: readonly Ratio[], title: string): string {
  const bottom = TOP + ROW_HEIGHT * ratios.length;
  const [width, height] = [LABELS_WIDTH + BARS_WIDTH + 70, bottom + 28];
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${width}" height="${height}" viewBox="0 0 ${width} ${height}" font-family="sans-serif" font-size="13">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    `<text x="16" y="24" font-size="15" font-weight="bold">${title}</text>`,
    `<text x="16" y="44">Our time or bytes over Flink's; shorter is better. Bars are cut off at ${WIDEST}.</text>`,
    ...PEERS.flatMap(({ name, colour }, at) => [
      `<rect x="${16 + 260 * at}" y="55" width="${BAR_HEIGHT}" height="${BAR_HEIGHT}" fill="${colour}"/>`,
      `<text x="${36 + 260 * at}" y="66">${name}</text>`,
    ]),
    `<path d="M${x(1)} ${TOP - 4}V${bottom + 4}" stroke="#555" stroke-dasharray="4 3"/>`,
    `<text x="${x(1)}" y="${bottom + 18}" text-anchor="middle">Flink</text>`,
    ...ratios.flatMap((ratio, index) => drawRow(ratio, TOP + ROW_HEIGHT * index)),
    '</svg>\n',
  ].join('\n');
}

function drawRow(row: Ratio, top: number): string[] {
  const costOf = (ratio: number): number => (row.better === 'lower' ? ratio : 1 / ratio);
  const label = row.measure.replace(/, (ms|MB)$/, '').replace(/s per second/, '');
  const bars = PEERS.flatMap(({ peer, colour }, at) => {
    const ratio = row[peer]?.ratio;
    if (ratio === undefined || !Number.isFinite(ratio)) return [];
    const [cost, y] = [costOf(ratio), top + BAR_HEIGHT * at];
    return [
      `<rect x="${x(0)}" y="${y}" width="${Math.max(1, x(cost) - x(0))}" height="${BAR_HEIGHT - 1}" fill="${colour}"/>`,
      `<text x="${x(0) - 6}" y="${y + 10}" font-size="11" text-anchor="end">${cost.toFixed(2)}</text>`,
    ];
  });
  return [`<text x="${x(0) - 48}" y="${top + 17}" text-anchor="end">${label}</text>`, ...bars];
}
