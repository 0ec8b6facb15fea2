import fc from 'fast-check';
import { histories } from './histories.js';
import { type Path, replay } from './replay.js';

export const MODES = (['auto', 'merge', 'copy'] as const).flatMap((strategy) =>
  (['point', 'range'] as const).map((clip) => ({ strategy, clip })),
);

/** Each number of key groups, with each usual way to restore. */
export const SETTINGS = [1, 128, 129, 1500].flatMap((keyGroups) =>
  MODES.map((mode) => ({ keyGroups, ...mode })),
);

/** Holds random histories to the model, and tells `onPaths` which paths of the engine each took. */
export async function search(
  setting: (typeof SETTINGS)[number],
  seed: number,
  numRuns: number,
  onPaths?: (paths: Set<Path>) => void,
): Promise<void> {
  const { keyGroups, ...mode } = setting;
  const property = fc.asyncProperty(histories(keyGroups, mode), async (history) => {
    const paths = await replay(keyGroups, history);
    onPaths?.(paths);
  });
  await fc.assert(property, {
    seed: seed * 10_000 + SETTINGS.indexOf(setting),
    numRuns,
    // Shrinking is slow, so it is cut short and the smallest failure so far is reported.
    interruptAfterTimeLimit: 90_000 * numRuns,
    markInterruptAsFailure: true,
  });
}
