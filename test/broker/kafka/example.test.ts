import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { expect, it, onTestFinished } from 'vitest';
import { freshTopic } from '../../support/kafka.js';
import { tempDir } from '../../support/temp-dir.js';

const built = (path: string) => new URL(`../../../dist/${path}`, import.meta.url);

it('runs the example, which carries its counts to a process with another directory', async () => {
  const { topic, send } = await freshTopic(2);
  const store = tempDir();
  for (const line of ['ada 1\n', 'ada 2\n']) {
    await send([{ key: 'ada', value: '' }]);
    const main = fileURLToPath(built('examples/kafka-word-count/main.js'));
    const child = spawn(process.execPath, [main, process.env.KEYGROUPS_TEST_KAFKA!, topic, store, tempDir()]);
    onTestFinished(() => void child.kill('SIGKILL'));
    const exited = once(child, 'close');
    let output = '';
    child.stdout.on('data', (text) => (output += text));
    await expect.poll(() => output).toBe(line);
    child.kill('SIGINT');
    expect(await exited).toEqual([0, null]);
  }
});
