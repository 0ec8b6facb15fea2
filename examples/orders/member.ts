import { type ChildProcess, spawn } from 'node:child_process';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';

const running = new Set<ChildProcess>();
process.once('exit', () => running.forEach((child) => child.kill('SIGKILL')));

/** One process that runs join.ts. The demonstration fails if it ends without being told to. */
export class Member {
  readonly #child: ChildProcess;
  #ending = false;

  constructor(broker: string, store: string, dir: string, flags: string[]) {
    const script = fileURLToPath(new URL('join.js', import.meta.url));
    const env = { ...process.env, PORT: '' }; // The members could not share a port.
    const child = (this.#child = spawn(process.execPath, [script, broker, store, dir, ...flags], {
      stdio: 'inherit',
      env,
    }));
    running.add(child);
    child.once('exit', (code, signal) => {
      running.delete(child);
      if (!this.#ending || (code ?? 0) !== 0) throw new Error(`A member ended with ${code ?? signal}`);
    });
  }

  signal(name: 'SIGSTOP' | 'SIGCONT'): void {
    this.#child.kill(name);
  }

  async end(name: 'SIGKILL' | 'SIGTERM'): Promise<void> {
    this.#ending = true;
    this.#child.kill(name);
    await once(this.#child, 'exit');
  }
}
