// Reads that go round the SDK. It takes over 200 ms to load in each thread, and most of the CPU of a small read. So
// once it has made one read of a bucket, we make others the same way: to the same host, with the same credentials.
// Whatever the server refuses is left to the SDK, which can renew the credentials, or say what is wrong.
import http from 'node:http';
import https from 'node:https';
import { createRequire } from 'node:module';
import type { S3Client } from '@aws-sdk/client-s3';

import type { HttpRequest, HttpResponse } from './request.js';

/** How to read a bucket's objects, as plain data that another thread can use too. */
export interface Route extends Pick<HttpRequest, 'protocol' | 'hostname' | 'port'> {
  readonly host: string;
  /** What comes before a key in the path. */
  readonly root: string;
  readonly region: string;
  readonly credentials: { accessKeyId: string; secretAccessKey: string; sessionToken?: string };
}

/** S3 allows 15 minutes. */
const MAX_SKEW_MS = 300_000;

let aws4: typeof import('aws4') | undefined;
const agents = { http: new http.Agent({ keepAlive: true }), https: new https.Agent({ keepAlive: true }) };

/** The route of a read that succeeded. There is none if it needed a corrected clock, or another kind of signature. */
export async function routeOf(client: S3Client, sent: HttpRequest, key: string): Promise<Route | undefined> {
  const { protocol, hostname, port, path, headers } = sent;
  const region = /^AWS4-HMAC-SHA256 Credential=.+?\/\d{8}\/([^/]+)\/s3\//.exec(
    headers.authorization ?? '',
  )?.[1];
  if (!region || Math.abs(client.config.systemClockOffset) > MAX_SKEW_MS) return undefined;
  const { accessKeyId, secretAccessKey, sessionToken } = await client.config.credentials();
  const root = path.split('/').slice(0, -key.split('/').length).join('/');
  const credentials = { accessKeyId, secretAccessKey, ...(sessionToken && { sessionToken }) };
  return { protocol, hostname, port, host: headers.host!, root, region, credentials };
}

/** Resolves once the reply's headers are there. */
export function readDirectly(
  route: Route,
  key: string,
  range: string | undefined,
  signal: AbortSignal,
): Promise<HttpResponse> {
  const { protocol, hostname, port, host, root, region, credentials } = route;
  const path = [root, ...key.split('/').map(encodeURIComponent)].join('/');
  aws4 ??= createRequire(import.meta.url)('aws4') as typeof import('aws4'); // Like the SDK, on first use.
  const signed = aws4.sign(
    { service: 's3', region, path, headers: { host, ...(range && { range }) } },
    credentials,
  );
  const [scheme, agent] = protocol === 'https:' ? [https, agents.https] : [http, agents.http];
  // An IPv6 address has brackets only in a URL.
  const target = { hostname: hostname.replace(/^\[|\]$/g, ''), port, path, headers: signed.headers };
  return new Promise((resolve, reject) => {
    scheme
      .get({ ...target, agent, signal }, (body) =>
        resolve({ statusCode: body.statusCode!, headers: body.headers as HttpResponse['headers'], body }),
      )
      .on('error', reject);
  });
}
