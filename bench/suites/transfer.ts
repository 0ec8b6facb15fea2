// The command's import, copy --key-groups and export. Lines go through pipes, so no file of them is needed.
import { once } from 'node:events';
import { readFile, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { crc32 } from '@node-rs/crc32';
import { progress, start } from '../measure.js';
import type { Row } from '../table.js';
import { keyOf, valueOf, type Workload } from '../workload.js';

const COMMAND = fileURLToPath(new URL('../measured-command.js', import.meta.url));
const LINES_PER_WRITE = 500;

export interface TransferFlags {
  readonly keys: readonly number[];
  readonly valueBytes: number;
}

/** A sum over lines that does not depend on their order. */
class Digest {
  sum = 0;
  #rest = '';

  add(text: string): string {
    const lines = (this.#rest + text).split('\n');
    this.#rest = lines.pop()!;
    for (const line of lines) this.sum = (this.sum + crc32(line)) % 2 ** 48;
    return text;
  }
}

export async function benchTransfer(
  { keys: sizes, valueBytes }: TransferFlags,
  scratch: string,
): Promise<Row[]> {
  const rows: Row[] = [];
  const [first, copy] = [join(scratch, 'imported'), join(scratch, 'copied')];
  for (const keys of sizes) {
    const [given, printed] = [new Digest(), new Digest()];
    const measure = async (args: string[], input?: Iterable<string>, output?: Digest): Promise<void> => {
      progress(`${args[0]} of ${keys.toLocaleString('en-US')} keys`);
      const { ms, cpuMs, residentMiB } = await run(args, join(scratch, 'usage.json'), input, output);
      rows.push({
        command: args[0]!,
        keys,
        seconds: ms / 1000,
        'µs a key': (1000 * ms) / keys,
        'CPU µs a key': (1000 * cpuMs) / keys,
        'peak resident MiB': residentMiB,
      });
    };
    await measure(['import', first, '-'], linesOf({ keys, valueBytes }, given));
    await measure(['copy', first, copy, '--key-groups', '512']);
    await rm(first, { recursive: true });
    await measure(['export', copy], undefined, printed);
    await rm(copy, { recursive: true });
    if (printed.sum !== given.sum) throw new Error('the export differs from what was imported');
  }
  return ['import', 'copy', 'export'].flatMap((name) => rows.filter(({ command }) => command === name));
}

function* linesOf(workload: Workload, digest: Digest): Generator<string> {
  for (let index = 0; index < workload.keys;) {
    let text = '';
    for (const end = Math.min(workload.keys, index + LINES_PER_WRITE); index < end; index++) {
      const value = valueOf(workload, index, 0).toString('base64');
      text += `{"state":"values","key":"${keyOf(index)}","value":{"$buffer":"${value}"}}\n`;
    }
    yield digest.add(text);
  }
}

async function run(
  args: readonly string[],
  report: string,
  input: Iterable<string> | undefined,
  output: Digest | undefined,
): Promise<{ ms: number; cpuMs: number; residentMiB: number }> {
  const began = performance.now();
  const child = start(process.execPath, [COMMAND, report, ...args], input);
  child.stdout.setEncoding('utf8').on('data', (text: string) => output?.add(text));
  const [status] = await once(child, 'close');
  const ms = performance.now() - began;
  if (status !== 0) throw new Error(`${args[0]} failed; its own message is above`);
  const usage = JSON.parse(await readFile(report, 'utf8')) as NodeJS.ResourceUsage;
  return { ms, cpuMs: (usage.userCPUTime + usage.systemCPUTime) / 1000, residentMiB: usage.maxRSS / 1024 };
}
