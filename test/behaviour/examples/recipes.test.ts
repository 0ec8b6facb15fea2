// Runs the code of docs/recipes.md as a reader would: saved under its names, beside the built package.
import { execFile } from 'node:child_process';
import { mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { expect, it } from 'vitest';
import { packageRoot } from '../../support/run-node.js';
import { tempDir } from '../../support/temp-dir.js';

const page = readFileSync(join(packageRoot, 'docs/recipes.md'), 'utf8');
/** Each block of code, with the output that the page shows after it. */
const files = Array.from(
  page.matchAll(/^```js\n(\/\/ (\S+)\n.*?)^```\n(?:\n```text\n(.*?)^```)?/gms),
  ([, code, name, output]) => ({ name: name!, code: code!, output }),
);

async function run(...args: string[]): Promise<string> {
  const cwd = tempDir();
  mkdirSync(join(cwd, 'node_modules'));
  symlinkSync(packageRoot, join(cwd, 'node_modules/keygroups'));
  for (const { name, code } of files) writeFileSync(join(cwd, name), code);
  return (await promisify(execFile)(process.execPath, args, { cwd })).stdout;
}

it.each(['run-windows.mjs', 'run-join.mjs'])('%s prints what the page says', async (program) => {
  expect(await run(program)).toBe(files.find(({ name }) => name === program)!.output);
});

it('the test of a job passes', async () => {
  expect(await run('--test', '--test-reporter=tap')).toMatch(/^# pass 1$/m);
});
