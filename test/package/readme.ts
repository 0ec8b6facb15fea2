// Runs the README's examples as a reader would: in order, in one folder. The README says what to expect.
//
// - An example is a `js` block, or an `npx keygroups` line of an `sh` block.
// - Each `// → text` in a program, and each `# → text` on or under a command, is a line that it prints. It may
//   print nothing else. `…` stands for any text, even several lines.
// - A Kafka job has its topics in a comment before its block, with the messages that are in them:
//   `<!-- topics: { "clicks": [{ "key": "ada", "value": "/" }], "totals": [] } -->`. Its broker is `localhost:9092`.
//   Once it has printed its lines it gets SIGTERM, and may die of that.
import { randomUUID } from 'node:crypto';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import type { Message } from 'kafkajs';
import { expect, onTestFinished } from 'vitest';
import { freshTopic } from '../support/kafka.js';
import { ROOT, run, type RunOptions, start } from './install.js';

export interface Example {
  kind: 'js' | 'sh';
  code: string;
  prints: RegExp;
  /** Only a Kafka job has them. */
  topics?: Record<string, Partial<Message>[]>;
}

const BLOCK = /(?:^<!-- topics: ([^>]*) -->\s+)?^```(js|sh)\n(.*?)^```$/gms;
const COMMAND = /^npx keygroups .*(?:\n# → .*)*/gm;
const BROKER = 'localhost:9092';

export function readmeExamples(): Example[] {
  const blocks = readFileSync(join(ROOT, 'README.md'), 'utf8').matchAll(BLOCK);
  return [...blocks].flatMap(([, topics, kind, code]): Example[] =>
    kind === 'js'
      ? [{ kind, code: code!, prints: outputOf(code!), topics: topics && JSON.parse(topics) }]
      : (code!.match(COMMAND) ?? []).map((line) => ({ kind: 'sh', code: line, prints: outputOf(line) })),
  );
}

function outputOf(code: string): RegExp {
  const text = [...code.matchAll(/(?:\/\/|#) → (.*)/g)].map(([, line]) => `${line}\n`).join('');
  return new RegExp(`^${text.replaceAll(/[$()*+.?[\\\]^{|}]/g, '\\$&').replaceAll('…', '.*')}$`, 's');
}

export async function checkExample(example: Example, cwd: string, options: RunOptions): Promise<void> {
  const { kind, code, prints, topics } = example;
  expect(code.includes(BROKER), `A broker and a comment with topics go together:\n${code}`).toBe(!!topics);
  const printed = { stdout: expect.stringMatching(prints), stderr: '' };
  if (kind === 'sh')
    return expect(await run(cwd, ['bash', '-o', 'pipefail', '-c', code], options), code).toEqual(printed);

  const program = `${cwd}-${randomUUID()}.js`;
  writeFileSync(program, topics ? await onTestBroker(code, topics) : code);
  if (!topics) return expect(await run(cwd, ['node', program], options), code).toEqual(printed);

  const job = start(cwd, ['node', program], options);
  onTestFinished(() => void job.child.kill('SIGKILL'));
  let stdout = '';
  job.child.stdout!.on('data', (text: string) => (stdout += text));
  const ended = job.catch((error: { signal: string; stdout: string; stderr: string }) => {
    if (error.signal !== 'SIGTERM') throw error;
    return error;
  });
  await Promise.race([ended, expect.poll(() => stdout, { timeout: 60_000, message: code }).toMatch(prints)]);
  job.child.kill('SIGTERM');
  expect(await ended, code).toMatchObject(printed);
}

/** The broker is shared, so the job's topics and group get names of their own. One partition keeps the order. */
async function onTestBroker(code: string, topics: NonNullable<Example['topics']>): Promise<string> {
  for (const [name, messages] of Object.entries(topics)) {
    const { topic, send } = await freshTopic(1);
    if (messages.length > 0) await send(messages.map((message) => ({ value: '', ...message })));
    code = code.replaceAll(
      new RegExp(`(?<=[tT]opics?(?::| ===) (?:\\[[^\\]]*)?)'${name}'`, 'g'),
      `'${topic}'`,
    );
  }
  return code
    .replaceAll("group: '", `group: '${randomUUID()}-`)
    .replaceAll(BROKER, process.env.KEYGROUPS_TEST_KAFKA!);
}
