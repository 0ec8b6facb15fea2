import { once } from 'node:events';
import { Agent, createServer, request, type IncomingMessage, type ServerResponse } from 'node:http';
import type { AddressInfo } from 'node:net';
import { buffer } from 'node:stream/consumers';
import { setTimeout as sleep } from 'node:timers/promises';

export type Fault =
  /** Drops the connection, or goes silent, before the server sees the request or after it has acted. */
  | { kind: 'reset' | 'stall'; when: 'before' | 'after' }
  /** Does the same once part of the reply's body is sent. */
  | { kind: 'reset' | 'stall'; afterBytes: number }
  /** Changes the first byte of the reply's body. */
  | { kind: 'corrupt' }
  /** Ends the reply in good order after part of its body, having given no Content-Length. */
  | { kind: 'shorten'; afterBytes: number }
  /** Passes the reply on with these headers added or replaced. */
  | { kind: 'headers'; headers: Record<string, string> }
  /** Answers in the server's place, with an S3 error such as 503 `SlowDown`, or with any body. */
  | { kind: 'reply'; status: number; code?: string; body?: string; headers?: Record<string, string> };

export type SeenRequest = Pick<IncomingMessage, 'headers'> & { method: string; url: string };

export interface FaultRule {
  /** Tested against the method and the URL, as in `PUT /bucket/key?partNumber=2`. Default: any request. */
  match?: RegExp;
  /** Whether it is only for requests with a Range header. */
  ranged?: boolean;
  /** Default 1. */
  times?: number;
}

export interface FaultyProxy {
  readonly endpoint: string;
  readonly requests: SeenRequest[];
  /** Added to every request, like a distant server's latency. */
  delayMs: number;
  /** Each request meets the first unspent fault that matches it. */
  inject(fault: Fault, rule?: FaultRule): void;
  /** Drops the unspent faults. */
  heal(): void;
  /** Requests whose reply is unfinished and whose connection is still open. */
  busy(): number;
  close(): Promise<void>;
}

/** An HTTP proxy on a loopback port that passes requests on to `target`, with their signatures intact. */
export async function faultyProxy(target: string, { delayMs = 0 } = {}): Promise<FaultyProxy> {
  const { hostname, port } = new URL(target);
  const agent = new Agent();
  const busy = new Set<ServerResponse>();
  let rules: { fault: Fault; match: RegExp; ranged: boolean; times: number }[] = [];

  function forward({ method, url, headers }: SeenRequest, body: Buffer): Promise<IncomingMessage> {
    return new Promise((resolve, reject) => {
      request({ hostname, port, method, path: url, headers, agent }, resolve).on('error', reject).end(body);
    });
  }

  async function serve(incoming: IncomingMessage, response: ServerResponse): Promise<void> {
    const seen = { method: incoming.method ?? '', url: incoming.url ?? '', headers: incoming.headers };
    proxy.requests.push(seen);
    const rule = rules.find(
      ({ match, ranged, times }) =>
        times > 0 && (!ranged || 'range' in seen.headers) && match.test(`${seen.method} ${seen.url}`),
    );
    if (rule) rule.times--;
    const fault = rule?.fault;
    const strike = (): void => {
      if (fault?.kind === 'reset') response.socket?.resetAndDestroy();
    };

    const body = await buffer(incoming);
    if (proxy.delayMs > 0) await sleep(proxy.delayMs);
    if (fault?.kind === 'reply') {
      response.writeHead(fault.status, { 'content-type': 'application/xml', ...fault.headers });
      response.end(fault.body ?? `<Error><Code>${fault.code}</Code><Message>${fault.code}</Message></Error>`);
      return;
    }
    if (fault && 'when' in fault && fault.when === 'before') return strike();

    const reply = await forward(seen, body);
    const replyBody = await buffer(reply);
    if (fault && 'when' in fault) return strike();
    if (fault?.kind === 'shorten') delete reply.headers['content-length'];
    if (fault?.kind === 'headers') Object.assign(reply.headers, fault.headers);
    response.writeHead(reply.statusCode ?? 502, reply.headers);
    if (fault?.kind === 'corrupt') replyBody[0]! ^= 1;
    if (!fault || !('afterBytes' in fault)) return void response.end(replyBody);
    if (fault.kind === 'shorten') return void response.end(replyBody.subarray(0, fault.afterBytes));
    // A TCP reset could overtake the bytes already sent, so a cut in mid-body closes in order.
    response.write(replyBody.subarray(0, fault.afterBytes), () => {
      if (fault.kind === 'reset') response.destroy();
    });
  }

  const server = createServer((incoming, response) => {
    busy.add(response);
    response.on('close', () => busy.delete(response));
    serve(incoming, response).catch(() => response.destroy());
  });
  server.keepAliveTimeout = 0;
  await once(server.listen(0, '127.0.0.1'), 'listening');

  const proxy: FaultyProxy = {
    endpoint: `http://127.0.0.1:${(server.address() as AddressInfo).port}`,
    requests: [],
    delayMs,
    inject: (fault, { match = /^/, ranged = false, times = 1 } = {}) =>
      void rules.push({ fault, match, ranged, times }),
    heal: () => void (rules = []),
    busy: () => busy.size,
    async close() {
      const closed = once(server.close(), 'close');
      server.closeAllConnections();
      agent.destroy();
      await closed;
    },
  };
  return proxy;
}
