// The fetch thread's side of protocol.ts.
import { subscribe } from 'node:diagnostics_channel';
import type { MessagePort } from 'node:worker_threads';
import type { DiagnosticEvents } from '../../../base/diagnostics.js';
import { messageOf } from '../../../base/errors.js';
import { workerFailure } from '../../../base/worker-pool.js';
import { loadSdk } from '../../../store/s3/client.js';
import type { Connection, Reply, Request } from '../protocol.js';
import { Fetcher } from './fetcher.js';

const HEARTBEAT_MS = 1000;

export function serve(parent: MessagePort, { usesS3 }: { usesS3: boolean }): void {
  if (usesS3) loadSdk().catch(() => {}); // The first request tries again, and reports it.
  // Channels belong to a thread, and the subscribers are on the other one.
  subscribe('keygroups:retry', (message) => {
    const event = message as DiagnosticEvents['keygroups:retry'];
    parent.postMessage({ ...event, error: new Error(messageOf(event.error)) });
  });
  parent.on('message', serveRestore);
}

function serveRestore({ setup, port, blockedPort, bell }: Connection): void {
  const fetcher = new Fetcher(setup);
  const ring = (): void => {
    Atomics.add(bell, 0, 1);
    Atomics.notify(bell, 0);
  };
  const heartbeat = setInterval(ring, HEARTBEAT_MS);

  async function answer({ id, method, args, blocked }: Request): Promise<void> {
    let reply: Reply;
    try {
      reply = { id, result: await Reflect.apply(fetcher[method].bind(fetcher), undefined, args) };
    } catch (error) {
      reply = { id, failure: workerFailure(error, 'fetch restored files') };
    }
    (blocked ? blockedPort : port).postMessage(reply);
    if (blocked) ring();
  }
  port.on('message', (request: Request) => void answer(request)).on('close', () => clearInterval(heartbeat));
}
