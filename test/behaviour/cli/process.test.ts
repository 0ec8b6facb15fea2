import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { describe, expect, it, onTestFinished } from 'vitest';
import { tempDir } from '../../support/temp-dir.js';
import {
  expectFailure,
  keygroups,
  MAIN,
  parseLines,
  runningJob,
  startProcess,
  testBackend,
} from '../../support/cli.js';

const onLinux = process.platform === 'linux';

/** An export of 8 MB that has begun, and waits in its first shard because nobody reads on. */
async function stalledExport() {
  const running = await runningJob({ retain: 1 });
  for (let key = 0; key < 800; key++) running.backend.value('big').set(key, 'x'.repeat(10_000));
  await running.job.checkpoint([running.backend]);
  const scratch = tempDir();
  const started = startProcess(process.execPath, [MAIN, 'export', running.store], {
    env: { TMPDIR: scratch },
  });
  await once(started.child.stdout, 'data');
  started.child.stdout.pause();
  expect(readdirSync(scratch)).toHaveLength(1);
  return { ...running, ...started, scratch };
}

/** Runs a shell line, in which `keygroups` is the command, on a pseudo-terminal. */
function onTerminal(line: string, env: Record<string, string>): ReturnType<typeof startProcess> {
  const command = line.replace('keygroups', 'exec "$NODE" "$MAIN"');
  return startProcess('script', ['-qec', command, '/dev/null'], {
    env: { ...env, NODE: process.execPath, MAIN },
  });
}

describe('an export in progress', () => {
  it.each([
    ['SIGINT', 130],
    ['SIGTERM', 143],
  ] as const)('stops quietly on %s, and removes its files', async (signal, code) => {
    const { child, outcome, scratch } = await stalledExport();
    child.kill(signal);
    expect(await outcome).toMatchObject({ code, stderr: '' });
    expect(readdirSync(scratch)).toEqual([]);
  });

  it('stops quietly when the pipe closes, and removes its files', async () => {
    const { child, outcome, scratch } = await stalledExport();
    child.stdout.destroy();
    expect(await outcome).toMatchObject({ code: 0, stderr: '' });
    expect(readdirSync(scratch)).toEqual([]);
  });

  it('says so if its checkpoint expires meanwhile', async () => {
    const { store, job, child, outcome } = await stalledExport();
    await job.checkpoint([await testBackend({ store, from: null })]);
    await job.collect();
    child.stdout.resume();
    const { code, stdout, stderr } = await outcome;
    expect(code).toBe(1);
    expect(stderr).toMatch(/the output is incomplete; .*keygroups copy/);
    expect(parseLines(stdout).length).toBeLessThan(800);
  });
});

it.runIf(onLinux)('Ctrl-C on a terminal ends a request that gets no answer', async () => {
  const server = createServer().listen(0, '127.0.0.1');
  onTestFinished(() => server.close().closeAllConnections());
  await once(server, 'listening');
  const { child, outcome } = onTerminal('keygroups verify s3://bucket/jobs', {
    AWS_ENDPOINT_URL: `http://127.0.0.1:${(server.address() as AddressInfo).port}`,
    AWS_REGION: 'us-east-1',
    AWS_ACCESS_KEY_ID: 'test',
    AWS_SECRET_ACCESS_KEY: 'test',
    AWS_EC2_METADATA_DISABLED: 'true',
  });
  await once(server, 'request');
  child.stdin.write('\x03');
  expect(await outcome).toEqual({ code: 130, stdout: '^C', stderr: '' });
});

describe.runIf(onLinux)('output', () => {
  it('that cannot be written is a failure', async () => {
    const { store, job, backend } = await runningJob();
    backend.value('s').set('ada', 1);
    await job.checkpoint([backend]);
    const args = ['-c', '"$@" >/dev/full', 'sh', process.execPath, MAIN, 'export', store];
    expectFailure(await startProcess('sh', args).outcome, 1, 'ENOSPC');
  });

  it('has a progress bar on a terminal, which is erased, and none elsewhere', async () => {
    const { store, job, backend } = await runningJob();
    backend.value('s').set('ada', 1);
    await job.checkpoint([backend]);
    const { stdout } = await onTerminal('keygroups verify "$STORE"', { STORE: store }).outcome;
    const frames = stdout.split('\r\x1b[K');
    expect(frames[1]).toMatch(/^Verifying █+░* \d+% of/);
    expect(frames.at(-1)).toMatch(/^CHECKPOINT/);
    expect((await keygroups(['verify', store])).stderr).toBe('');
  });

  it('has no stored control character on a terminal', async () => {
    const nasty = 'a\x1b[2J\x07\x7f\x9b\u202e\nb';
    const { store, job, backend } = await runningJob({ operators: [nasty] }, { operator: nasty });
    backend.value(nasty).set(nasty, nasty);
    await job.checkpoint([backend], { offsets: { [nasty]: nasty }, meta: nasty });

    const lines = [
      'inspect "$STORE"',
      'plan "$STORE" --parallelism 1',
      'get "$STORE" s k',
      'export "$STORE" 2>/dev/null',
    ];
    const outcomes = await Promise.all(
      lines.map((line) => onTerminal(`keygroups ${line}`, { STORE: store }).outcome),
    );
    for (const { stdout } of outcomes) {
      expect(stdout).toContain('a\\u001b[2J\\u0007\\u007f\\u009b\\u202e');
      expect(stdout.replaceAll('\r\n', '')).not.toMatch(/[\p{Cc}\u202e]/u);
    }
    expect(JSON.parse(outcomes[3]!.stdout)).toEqual({ state: nasty, key: nasty, value: nasty });
  });
});
