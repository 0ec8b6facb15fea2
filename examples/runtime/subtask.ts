// The inside of a subtask's process: one backend, one operator, and calls from the coordinator.
import {
  type Backend,
  type BackendOptions,
  type Handle,
  type Json,
  openBackend,
  type RestoreReport,
  type SnapshotOptions,
} from 'keygroups';

/** An operator's methods are synchronous, so a barrier never falls inside one. */
export interface Operator {
  /** What to keep with the subtask's handle. */
  meta?(): Json;
}

/** What every subtask answers to, besides its operator's methods. */
export interface Lifecycle {
  open(options: BackendOptions): Promise<RestoreReport>;
  snapshot(options: SnapshotOptions): Promise<Handle>;
  confirm(checkpointId: number): void;
}

export interface Request {
  readonly id: number;
  readonly method: string;
  readonly args: unknown[];
}

export type Reply = { id: number; result: unknown } | { id: number; error: string };

export function serve(OperatorClass: new (backend: Backend) => object): void {
  let backend: Backend;
  let operator: Operator;
  const lifecycle: Lifecycle = {
    async open(options) {
      backend = await openBackend(options);
      operator = new OperatorClass(backend);
      // Only so that the report counts every clipped key. A real job starts at once.
      if (!backend.restored.lazy) await backend.idle();
      return backend.restored;
    },
    snapshot: (options) => backend.snapshot({ ...options, meta: operator.meta?.() }),
    confirm: (checkpointId) => backend.confirm(checkpointId),
  };

  async function answer({ id, method, args }: Request): Promise<Reply> {
    try {
      const target = method in lifecycle ? lifecycle : operator;
      const result: unknown = await Reflect.apply(Reflect.get(target, method), target, args);
      // The coordinator sends no more records until it has this reply, so waiting here slows the source.
      if (backend.needsDrain) await backend.drain();
      return { id, result };
    } catch (error) {
      return { id, error: (error as Error).message };
    }
  }

  // Messages arrive in order, so a snapshot holds exactly the records that were sent before it.
  process.on('message', (request: Request) => {
    void answer(request).then((reply) => process.send!(reply, () => {}));
  });
  process.on('disconnect', () => process.exit());
  process.on('SIGINT', () => {}); // Ctrl-C reaches every process; the coordinator decides when this one ends.
}
