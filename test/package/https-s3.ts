import { once } from 'node:events';
import { existsSync, readdirSync, readFileSync, statSync } from 'node:fs';
import { createServer } from 'node:https';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { onTestFinished } from 'vitest';
import { run } from './install.js';

/** Serves each folder in `root` as a read-only bucket, under a new certificate that it leaves in `cert.pem`. */
export async function httpsS3(root: string): Promise<string> {
  const request = 'req -x509 -newkey rsa:2048 -nodes -days 1 -keyout key.pem -out cert.pem';
  const subject = '-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1';
  await run(root, `openssl ${request} ${subject}`.split(' '));
  const [key, cert] = ['key.pem', 'cert.pem'].map((name) => readFileSync(join(root, name)));

  const server = createServer({ key, cert }, ({ url, headers }, response) => {
    const { pathname, searchParams } = new URL(url!, 'https://127.0.0.1');
    const path = join(root, pathname);
    response.setHeader('x-amz-request-id', 'test');
    if (searchParams.has('list-type')) return response.end(listing(path, searchParams.get('prefix') ?? ''));
    if (!existsSync(path)) return response.writeHead(404).end('<Error><Code>NoSuchKey</Code></Error>');
    const bytes = readFileSync(path);
    response.setHeader('etag', '"test"');
    const [, first, last] = /^bytes=(\d+)-(\d*)$/.exec(headers.range ?? '') ?? [];
    if (first === undefined) return response.end(bytes);
    const end = Math.min(bytes.length - 1, Number(last || Infinity));
    response.statusCode = 206;
    response.setHeader('content-range', `bytes ${first}-${end}/${bytes.length}`);
    return response.end(bytes.subarray(Number(first), end + 1));
  });
  await once(server.listen(0, '127.0.0.1'), 'listening');
  onTestFinished(() => server.close().closeAllConnections());
  return `https://127.0.0.1:${(server.address() as AddressInfo).port}`;
}

function listing(bucket: string, prefix: string): string {
  const contents = (readdirSync(bucket, { recursive: true }) as string[]).sort().flatMap((name) => {
    const stats = statSync(join(bucket, name));
    if (!stats.isFile() || !name.startsWith(prefix)) return [];
    return `<Contents><Key>${name}</Key><Size>${stats.size}</Size></Contents>`;
  });
  return `<ListBucketResult><IsTruncated>false</IsTruncated>${contents.join('')}</ListBucketResult>`;
}
