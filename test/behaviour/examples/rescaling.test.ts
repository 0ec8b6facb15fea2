import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { readCheckpoint } from 'keygroups';
import { describe, expect, it } from 'vitest';
import { packageRoot, runNode } from '../../support/run-node.js';
import { tempDir } from '../../support/temp-dir.js';

describe('the program that rescales several processes', () => {
  it('counts every click once, also when it is run again from its checkpoint', async () => {
    const [store, dir] = [tempDir(), tempDir()];
    let offset = 0;
    for (let run = 0; run < 2; run++) {
      const { stdout, ...ending } = await runNode(['dist/examples/rescale/main.js', store, dir]);
      expect(ending).toEqual({ status: 0, stderr: '' });
      expect(stdout).toMatch(/^Rescaled to 3 .*\nRescaled to 2 .*\nSent (\d+) clicks, and counted \1\n$/);
      const reached = Number((await readCheckpoint(store))!.offsets.clicks);
      expect(reached).toBeGreaterThan(offset);
      offset = reached;
    }
  });

  it('is the one that the manual shows', () => {
    const source = readFileSync(join(packageRoot, 'examples/rescale/main.ts'), 'utf8');
    expect(source.trimEnd().split('\n').length).toBeLessThanOrEqual(100);
    expect(readFileSync(join(packageRoot, 'docs/rescaling.md'), 'utf8')).toContain(source);
  });
});

it('relieves a hot subtask by moving a few key groups while it counts', async () => {
  const { stdout, ...ending } = await runNode(['dist/examples/hot-keys/main.js']);
  expect(ending).toEqual({ status: 0, stderr: '' });
  const shares = stdout.match(/\d+(?=%)/g)!.map(Number);
  expect(shares).toHaveLength(8);
  expect(shares[0]).toBeGreaterThan(60);
  expect(Math.max(...shares.slice(4))).toBeLessThanOrEqual(29);
  expect(stdout).toMatch(/Moved 1?\d of 128 key groups\. Of [1-9][\d,]* views meanwhile, [1-9]/);
  expect(stdout).toMatch(/^OK: /m);
});
