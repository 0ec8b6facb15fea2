import { readFileSync, renameSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { readSeal, stampOf, writeSeal } from '../../../src/files/cache.js';
import { tempDir } from '../../support/temp-dir.js';

const NAMES = ['a', 'b', 'c'];

function files(): { dir: string; whole: Map<string, bigint> } {
  const dir = tempDir();
  for (const name of NAMES) writeFileSync(join(dir, name), 'whole');
  return { dir, whole: new Map(NAMES.map((name) => [name, stampOf(join(dir, name))!.modifiedNs])) };
}

// Other systems have no boot id, and seal nothing.
describe.runIf(process.platform === 'linux')('a seal', () => {
  it('vouches for untouched files, and not for one that was rewritten or replaced', async () => {
    const { dir, whole } = files();
    await writeSeal(dir, whole);
    expect(readSeal(dir, NAMES)).toEqual(NAMES);
    writeFileSync(join(dir, 'a'), 'WHOLE');
    writeFileSync(join(dir, 'new'), 'WHOLE');
    renameSync(join(dir, 'new'), join(dir, 'b'));
    expect(readSeal(dir, NAMES)).toEqual(['c']);
  });

  it('leaves out a file that was modified after it was known to be whole', async () => {
    const { dir, whole } = files();
    await writeSeal(dir, whole.set('a', whole.get('a')! - 1n));
    expect(readSeal(dir, NAMES)).toEqual(['b', 'c']);
  });

  it('is void after a reboot', async () => {
    const { dir, whole } = files();
    await writeSeal(dir, whole);
    writeFileSync(join(dir, 'seal'), readFileSync(join(dir, 'seal'), 'utf8').replace(/.*/, 'another boot'));
    expect(readSeal(dir, NAMES)).toEqual([]);
  });
});
