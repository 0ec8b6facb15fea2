import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { expect, it, onTestFinished } from 'vitest';

const inProject = (path: string) => fileURLToPath(new URL(`../../../${path}`, import.meta.url));

it(
  'gives each order one right result through kills, a pause, a killed broker and growth',
  { timeout: 600_000 },
  async () => {
    // The example kills its broker, so it must not get the one that the other tests share.
    const env = { ...process.env, KEYGROUPS_TEST_KAFKA: '' };
    const command = [process.execPath, inProject('dist/examples/orders/main.js')];
    const child = spawn(inProject('scripts/with-kafka'), command, { env });
    const exited = once(child, 'close');
    onTestFinished(async () => {
      child.kill('SIGTERM');
      await exited;
    });
    let output = '';
    for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (output += text));
    expect(await exited, output).toEqual([0, null]);
    // Of the first 11,000 orders, three in every nine are paid late or never.
    expect(output).toContain('12000 orders, 12000 results: 8334 paid, 3666 unpaid, 0 wrong');
  },
);
