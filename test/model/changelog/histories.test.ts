// Seeded histories of restarts, rescales in place, fenced writers that go on writing, failing appends and commits that overlap
// with writes. Whatever was committed last must restore, from its snapshot and from the whole log.
import { type Backend, keyGroupOf, rangesOf } from 'keygroups';
import { expect, it } from 'vitest';
import { altered, makeFileLog, Rig, type Run } from '../../support/changelog/rig.js';

const SEEDS = Number(process.env.KEYGROUPS_TEST_SEEDS ?? 2);
const STEPS = 24;

function randomOf(seed: number): (below: number) => number {
  let state = seed;
  return (below) => Math.floor(((state = (Math.imul(state, 1664525) + 1013904223) >>> 0) / 2 ** 32) * below);
}

function ownerOf(key: string, backends: Backend[]): Backend | undefined {
  const group = keyGroupOf(key);
  return backends.find(({ ranges }) => ranges.some(({ start, end }) => start <= group && group < end));
}

it.each(Array.from({ length: SEEDS }, (_, index) => index + 1))(
  'restores what was committed, seed %i',
  async (seed) => {
    const random = randomOf(seed * 7919);
    const rig = new Rig((await makeFileLog(1 + (seed % 3))).changelog, { retain: 100 });
    const late: (() => Promise<unknown>)[] = [];
    let faulty = false;
    const changelog = altered(rig.changelog, (real) => ({
      async append(...call) {
        if (!faulty || random(6) > 0) return real.append(...call);
        late.push(() => real.append(...call));
        throw new Error('timed out');
      },
    }));
    const scribble = ({ backends }: Run, model: Map<string, unknown>, value: unknown): void => {
      for (let writes = random(5); writes > 0; writes--) {
        const key = `key-${random(12)}`;
        const state = ownerOf(key, backends)?.value('v');
        if (!state) continue;
        for (const target of random(4) === 0 ? [state, model] : []) target.delete(key);
        for (const target of random(2) === 0 ? [state, model] : []) target.set(key, value);
      }
    };

    const zombies: Run[] = [];
    let run = await rig.start({ changelog });
    await run.snapshot();
    let live = new Map<string, unknown>();
    let committed = {};

    /** One backend at a time, so that a key group may for a while have two that write its records, or none. */
    async function rescale(value: string): Promise<void> {
      const from = await run.light().catch(() => undefined);
      if (!from) return;
      committed = Object.fromEntries(live);
      const owners = Array.from({ length: 5 }, () => random(run.backends.length));
      const next = Array.from({ length: 128 }, (_, group) => owners[Math.floor(group / 26)]!);
      const answers: (() => void)[] = [];
      const moves = run.backends.map(async (backend, at) => {
        const move = (options: object): Promise<unknown> =>
          backend
            .rescale({ range: rangesOf(at, next), from, ...options })
            .catch((error: { code: string }) => {
              expect(error.code).toBe('UNAVAILABLE');
              return move({});
            });
        await move({ from: new Promise((resolve) => answers.push(() => resolve(from))) });
      });
      for (const [at, answer] of answers.entries()) {
        const stranger = zombies.at(-1);
        if (stranger) scribble(stranger, new Map(), 'late');
        answer();
        await Promise.all([moves[at], stranger?.flush().catch(() => {})]);
        scribble(run, live, value);
        await run.backends[at]!.snapshot({ checkpointId: 1, light: true }).catch(() => {});
      }
    }

    for (let step = 0; step < STEPS; step++) {
      faulty = random(5) > 0;
      if (!faulty) {
        zombies.push(run);
        run = await rig.start({ changelog }, 1 + random(3));
        live = new Map(Object.entries(committed));
        expect(run.values()).toEqual(committed);
      }
      const strangers = [...zombies.slice(-2), ...late.splice(0, random(3))].map((stranger) => {
        if (typeof stranger === 'function') return stranger();
        scribble(stranger, new Map(), 'late');
        return stranger.flush().catch(() => {});
      });
      if (random(2) === 0) await Promise.all(strangers);
      const commits = Array.from({ length: 1 + random(2) }, (_, index) => {
        scribble(run, live, `${step}.${index}`);
        const atBarrier = Object.fromEntries(live);
        return (random(6) === 0 ? run.snapshot() : run.light()).then(
          () => void (committed = atBarrier),
          (error: { code: string }) => expect(['UNAVAILABLE', 'SUPERSEDED']).toContain(error.code),
        );
      });
      await Promise.all([...strangers, ...commits]);
      if (run.backends.length > 1 && random(2) === 0) await rescale(`${step} moved`);
      const cleanStart = random(2) === 0;
      const restored = await rig.peek({ cleanStart });
      expect(restored.values).toEqual(committed);
      if (cleanStart) expect(restored.changelog!.snapshotId).toBeUndefined();
    }
  },
);
