// npm run soak -- [--schedules 10000] [--histories 240] [--kills 200] [--rescales 100] [--seed 1]
import { parseArgs } from 'node:util';
import { search, SETTINGS } from '../property/search.js';
import { simulate } from '../simulation/simulate.js';
import { killLoop } from './kill-loop.js';
import { levelOff } from './levelling.js';

const { values } = parseArgs({
  options: {
    schedules: { type: 'string', default: '10000' },
    histories: { type: 'string', default: '240' },
    kills: { type: 'string', default: '200' },
    rescales: { type: 'string', default: '100' },
    seed: { type: 'string', default: '1' },
  },
});

function flag(name: keyof typeof values): number {
  if (/^\d+$/.test(values[name])) return Number(values[name]);
  console.error(`--${name} takes a whole number`);
  return process.exit(2);
}

const [schedules, histories, kills, rescales, seed] = [
  flag('schedules'),
  flag('histories'),
  flag('kills'),
  flag('rescales'),
  flag('seed'),
];
const sorted = (counts: object): object =>
  Object.fromEntries(Object.entries(counts).sort(([a], [b]) => a.localeCompare(b)));

if (schedules > 0) {
  const { counts, failures, cpuSeconds } = await simulate(seed, schedules, ({ done, failures }) => {
    if (done % 500 === 0) console.error(`${done} schedules, ${failures.length} seeds failed`);
  });
  failures.forEach((failure, index) => console.error(index < 3 ? failure : failure.split('\n')[0]));
  console.log('Simulation', { seedsFailed: failures.length, cpuSeconds, ...sorted(counts) });
  if (failures.length > 0) process.exit(1);
}

if (histories > 0) {
  const taken: Record<string, number> = {};
  for (const [index, setting] of SETTINGS.entries()) {
    const share = Math.floor((histories + index) / SETTINGS.length);
    if (share === 0) continue;
    await search(setting, seed, share, (paths) =>
      paths.forEach((path) => (taken[path] = (taken[path] ?? 0) + 1)),
    );
    console.error(`${share} histories equal the model with ${JSON.stringify(setting)}`);
  }
  console.log('Property test', { histories, ...sorted(taken) });
}

if (kills > 0) console.log('Kill loop', await killLoop(seed, kills));

if (rescales > 1) console.log('Peaks in each half of the rescales', await levelOff(seed, rescales, 12));
