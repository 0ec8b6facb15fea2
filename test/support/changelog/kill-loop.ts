import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';
import { expect, onTestFinished } from 'vitest';
import { tempDir } from '../temp-dir.js';

const COUNTER = fileURLToPath(new URL('counter.js', import.meta.url));

/** The line at which a process is killed, and which of its kind. One that skips the stage dies at a commit. */
const STAGES = [
  ['committed', 3],
  ['replay', 1],
  ['trim', 1],
  ['cut', 5],
  ['committed', 2], // While a rescale restores.
  ['restored', 1],
  ['committed', 7],
  ['rescaled', 1],
  ['cut', 2],
] as const;

/** `halfway` starts compaction. From then on, a restore may be INEXACT, and is never wrong. */
export async function killLoop(
  usualKills: number,
  topic?: string,
  halfway?: () => Promise<unknown>,
): Promise<void> {
  const kills = Number(process.env.KEYGROUPS_TEST_KILLS ?? usualKills);
  const root = tempDir();
  let committed = 0;
  const totals = { replayed: 0, trimmed: 0 };
  for (let kill = 0; kill < kills; kill++) {
    const [stage, count] = kill === kills - 1 ? ['restored', 1] : STAGES[kill % STAGES.length]!;
    const options = { root, topic, parallelism: 1 + (Math.floor(kill / 2) % 3), cleanStart: kill % 4 === 3 };
    if (kill === kills >> 1) await halfway?.();
    const mayRewind = halfway !== undefined && kill >= kills >> 1;
    // A rescale has no checkpoint to rewind to, should it outlast the compaction lag.
    const rescales = options.parallelism > 1 && !mayRewind;
    const child = spawn(process.execPath, [COUNTER, JSON.stringify({ ...options, mayRewind, rescales })]);
    onTestFinished(() => void child.kill('SIGKILL'));
    const exited = once(child, 'close');
    let errors = '';
    child.stderr.on('data', (text) => (errors += text));
    const seen = new Map<string, number>();
    for await (const line of createInterface(child.stdout)) {
      const [word, ...numbers] = line.split(' ');
      const [offset = 0, replayed = 0, trimmed = 0] = numbers.map(Number);
      if (word === 'restored' && !seen.has('rewound')) expect(offset).toBeGreaterThanOrEqual(committed);
      if (word === 'restored' || word === 'committed') committed = offset;
      totals.replayed += replayed;
      totals.trimmed += trimmed;
      seen.set(word!, (seen.get(word!) ?? 0) + 1);
      if (seen.get(stage) === count || seen.get('committed') === 8) child.kill('SIGKILL');
    }
    expect([errors, await exited]).toEqual(['', [null, 'SIGKILL']]);
  }
  for (const [name, total] of Object.entries(totals)) expect(total, name).toBeGreaterThan(0);
}
