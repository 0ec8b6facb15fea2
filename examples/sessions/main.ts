import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { type Place, runCommand } from '../runtime/command.js';
import { runJob } from '../runtime/coordinator.js';
import { count } from '../runtime/report.js';
import { BATCH_CLICKS, type Click, clickAt, CLICKS, LATENESS_MS, type Session } from './clicks.js';
import type { Landings } from './landings.js';
import type { Sessionizer } from './sessionizer.js';

const USAGE = `Usage: npm run example:sessions -- [--store <location>]

Cuts a click stream into sessions by event time, with one operator keyed by user and one by landing
page. The job is killed and resumes at another parallelism, and its sessions are compared with those of
an uninterrupted run.`;

/** Positions are offsets in the click stream. */
interface Life {
  readonly sessionizers: number;
  readonly landings: number;
  readonly checkpointsAt: number[];
  readonly killedAt?: number;
}

const UNINTERRUPTED: Life = { sessionizers: 1, landings: 1, checkpointsAt: [] };
const LIVES: Life[] = [
  { sessionizers: 2, landings: 3, checkpointsAt: [6000, 12_000], killedAt: 17_000 },
  { sessionizers: 3, landings: 1, checkpointsAt: [18_000, 24_000] },
];

const SESSIONIZER = new URL('sessionizer.js', import.meta.url);
const LANDINGS = new URL('landings.js', import.meta.url);

type SessionsByPage = Map<string, Session[]>;

/** Resolves to the sessions, unless this life ends in a kill. */
function live(place: Place, life: Life, log: (line: string) => void): Promise<SessionsByPage> {
  return runJob(place, ['sessionize', 'landings'], log, async (job) => {
    let offset = Number(job.restored?.offsets.clicks ?? 0);
    const start = job.restored
      ? `resuming from checkpoint ${job.restored.id} at click ${offset}`
      : 'starting empty';
    log(`\nParallelism ${life.sessionizers} and ${life.landings}, ${start}`);
    const sessionizers = await job.start<Sessionizer>('sessionize', SESSIONIZER, life.sessionizers);
    const landings = await job.start<Landings>('landings', LANDINGS, life.landings);

    /** A batch goes through both operators before this resolves, so nothing is between them at a barrier. */
    async function send(clicks: Click[], watermark: number): Promise<void> {
      const byUser = sessionizers.route(clicks, (click) => click.user);
      const ended = await Promise.all(
        sessionizers.subtasks.map((subtask, index) => subtask.call('process', byUser[index]!, watermark)),
      );
      // In an order that does not depend on the parallelism.
      const sessions = ended.flat().sort((a, b) => a.end - b.end || a.user - b.user);
      await landings.send(
        sessions,
        (session) => session.pages[0]!,
        (subtask, batch) => subtask.call('add', batch),
      );
    }

    async function readTo(end: number): Promise<void> {
      while (offset < end) {
        const clicks = Array.from({ length: BATCH_CLICKS }, () => clickAt(offset++));
        await send(clicks, Math.max(...clicks.map((click) => click.time)) - LATENESS_MS);
      }
    }

    for (const end of life.checkpointsAt) {
      await readTo(end);
      await job.checkpoint({ clicks: String(offset) }, `click ${offset}`);
    }
    await readTo(life.killedAt ?? CLICKS);
    if (life.killedAt !== undefined) {
      await job.kill();
      log(`  killed with SIGKILL at click ${offset}`);
      return new Map();
    }
    await send([], Infinity); // The stream has ended, and so has every session.
    return new Map((await Promise.all(landings.subtasks.map((subtask) => subtask.call('lists')))).flat());
  });
}

async function run(place: Place): Promise<void> {
  console.log(`Cutting ${count(CLICKS, 'click')} into sessions`);
  let found: SessionsByPage = new Map();
  for (const life of LIVES) found = await live(place, life, console.log);

  const tempDir = join(place.tempDir, 'uninterrupted');
  const expected = await live({ ...place, tempDir, store: join(tempDir, 'store') }, UNINTERRUPTED, () => {});
  if (!isDeepStrictEqual(found, expected))
    throw new Error('The sessions differ from those of an uninterrupted run');

  console.log('\nBy landing page');
  for (const [page, sessions] of [...found].sort(([, a], [, b]) => b.length - a.length)) {
    console.log(`  ${page.padEnd(10)} ${summary(sessions)}`);
  }
  console.log(
    `\nOK: the sessions match those of an uninterrupted run (${summary([...found.values()].flat())})`,
  );
}

function summary(sessions: Session[]): string {
  const clicks = sessions.reduce((sum, session) => sum + session.pages.length, 0);
  return `${count(sessions.length, 'session')}, ${count(clicks, 'click')}`;
}

await runCommand({ name: 'sessions', usage: USAGE, takesFiles: false, run });
