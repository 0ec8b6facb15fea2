import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { onTestFinished } from 'vitest';
import { s3Store } from 'keygroups';

const SLICE_BYTES = 4096;

type Spoils = (request: { name: string; isRanged: boolean; isTail: boolean }) => boolean | 'never';

/** Serves a directory's objects as S3 would, with right headers and, where `spoils` says so, wrong bytes or no reply. */
export async function gateway(dir: string, spoils: Spoils) {
  const server = createServer((request, response) => {
    const name = new URL(request.url!, 'http://127.0.0.1').pathname.replace('/bucket/', '');
    const whole = readFileSync(join(dir, name));
    const range = /bytes=(\d+)-(\d*)/.exec(request.headers.range ?? '');
    const [start, end] = [
      Number(range?.[1] ?? 0),
      Math.min(whole.length, Number(range?.[2] || Infinity) + 1),
    ];
    const body = whole.subarray(start, end);
    const isSpoilt = spoils({ name, isRanged: range !== null, isTail: end === whole.length });
    if (isSpoilt === 'never') return;
    if (isSpoilt) body.fill('<html>');
    response.writeHead(range ? 206 : 200, {
      'content-length': body.length,
      etag: '"1"',
      ...(range && { 'content-range': `bytes ${start}-${end - 1}/${whole.length}` }),
    });
    if (!isSpoilt) return void response.end(body);
    // Wrong bytes come slowly, so that some are still on their way when the right ones have arrived.
    const trickle = (at: number): void => {
      if (at >= body.length || response.destroyed) return void response.end();
      response.write(body.subarray(at, at + SLICE_BYTES), () => setTimeout(trickle, 1, at + SLICE_BYTES));
    };
    trickle(0);
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => server.close().closeAllConnections());
  return s3Store({
    bucket: 'bucket',
    endpoint: `http://127.0.0.1:${(server.address() as AddressInfo).port}`,
    region: 'us-east-1',
    credentials: { accessKeyId: 'key', secretAccessKey: 'secret' },
  });
}
