import { formatNumber } from '../table.js';
import { BUCKET_MS, type Figures, LEAD_MS, type Method } from './live-trial.js';

export interface Timeline {
  readonly method: Method;
  readonly figures: Figures;
  readonly timeline: readonly number[];
}

const [LEFT, TOP, WIDTH, PANEL_HEIGHT, PLOT_HEIGHT] = [64, 62, 712, 104, 68];
/** A job that catches up is far above the arrival rate. That is cut off, so that the gaps stay easy to see. */
const HIGHEST = 2;
const NAMES = { live: 'In place', warmed: 'Restart, warmed', lazy: 'Restart, lazy', cold: 'Restart, cold' };

/** An SVG of records per second over time, with a panel for each method. `rate` is that of their arrival. */
export function drawTimelines(timelines: readonly Timeline[], rate: number, title: string): string {
  const lengthMs = timelines[0]!.timeline.length * BUCKET_MS;
  const x = (ms: number): number => Math.round(LEFT + (WIDTH * ms) / lengthMs);
  const bottom = TOP + PANEL_HEIGHT * timelines.length;
  const seconds = (lengthMs - LEAD_MS) / 1000;
  const step = Math.ceil(seconds / 10);
  const ticks = Array.from({ length: Math.floor(seconds / step) + 1 }, (_, index) => index * step);

  const panels = timelines.flatMap(({ method, figures, timeline }, index) => {
    const base = TOP + PANEL_HEIGHT * (index + 1);
    const y = (perSecond: number): number =>
      Math.round(base - PLOT_HEIGHT * Math.min(1, perSecond / (HIGHEST * rate)));
    const colour = method === 'live' ? '#2f7fc1' : '#8c959f';
    const outline = timeline.map((perSecond, bucket) => `V${y(perSecond)}H${x((bucket + 1) * BUCKET_MS)}`);
    const [moved, stayed] = [figures.movedWaitMs, figures.stayedWaitMs].map((ms) =>
      formatNumber(Math.round(ms)),
    );
    const caption = `keys that move wait ${moved} ms, keys that stay up to ${stayed} ms; ${formatNumber(figures.lateRecords)} records late`;
    return [
      `<text x="${LEFT}" y="${base - PLOT_HEIGHT - 8}" font-weight="bold">${NAMES[method]}</text>`,
      `<text x="${LEFT + WIDTH}" y="${base - PLOT_HEIGHT - 8}" text-anchor="end" fill="#57606a">${caption}</text>`,
      `<path d="M${LEFT} ${base}${outline.join('')}V${base}Z" fill="${colour}"/>`,
      `<path d="M${LEFT} ${base}h${WIDTH}" stroke="#57606a"/>`,
      `<path d="M${x(LEAD_MS)} ${base}v${-PLOT_HEIGHT}" stroke="#000" stroke-dasharray="4 3"/>`,
      ...[0, rate].map(
        (level) =>
          `<text x="${LEFT - 8}" y="${y(level) + 4}" text-anchor="end">${formatNumber(level)}</text>`,
      ),
    ];
  });
  const [width, height] = [LEFT + WIDTH + 24, bottom + 32];
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${width}" height="${height}" viewBox="0 0 ${width} ${height}" font-family="sans-serif" font-size="13">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    `<text x="16" y="24" font-size="15" font-weight="bold">${title}</text>`,
    `<text x="16" y="44">Records handled per second, while ${formatNumber(rate)} arrive. Catching up is cut off at ${formatNumber(HIGHEST * rate)}.</text>`,
    ...panels,
    ...ticks.map(
      (second) =>
        `<text x="${x(LEAD_MS + 1000 * second)}" y="${bottom + 20}" text-anchor="middle">${second ? `${second} s` : 'barrier'}</text>`,
    ),
    '</svg>\n',
  ].join('\n');
}
