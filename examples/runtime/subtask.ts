// The inside of a subtask's process: one backend, one operator, and calls from the coordinator.
import {
  type Backend,
  type BackendOptions,
  type Checkpoint,
  type Handle,
  type Json,
  openBackend,
  type Ranges,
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
  prepare(range: Ranges): Promise<void>;
  /** With `range`, a rescale begins at the same barrier. */
  snapshot(options: SnapshotOptions, range?: Ranges): Promise<Handle>;
  confirm(checkpointId: number): void;
  /** Takes the checkpoint of that barrier, and resolves when the subtask owns its new key groups. */
  finishRescale(checkpoint: Checkpoint): Promise<void>;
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
  let rescale: Promise<unknown>;
  let onCommit: (checkpoint: Checkpoint) => void;
  const lifecycle: Lifecycle = {
    async open(options) {
      backend = await openBackend(options);
      operator = new OperatorClass(backend);
      return backend.restored;
    },
    prepare: (range) => backend.prepare({ range }),
    snapshot(options, range) {
      const handle = backend.snapshot({ ...options, meta: operator.meta?.() });
      if (range) {
        rescale = backend.rescale({ range, from: new Promise((resolve) => (onCommit = resolve)) });
        rescale.catch(() => {}); // `finishRescale` reports it.
      }
      return handle;
    },
    confirm: (checkpointId) => backend.confirm(checkpointId),
    async finishRescale(checkpoint) {
      onCommit(checkpoint);
      await rescale;
    },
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
