// What passes between a backend's thread and the fetch thread.
import type { MessagePort } from 'node:worker_threads';
import type { WorkerFailure } from '../../base/worker-pool.js';
import type { StoredFile, StoredShard } from '../../format/handle.js';
import type { DatabaseLoan } from '../../rocksdb/database.js';
import type { Hole } from '../../rocksdb/table.js';
import type { DatabaseBudget } from '../../rocksdb/tuning.js';
import type { StoreRecipe } from '../../store/object-store.js';
import type { Reads } from '../engine.js';
import type { LogIndex } from './logged-rows.js';

/** How long the store may send nothing before whatever waits for it fails. */
export const PATIENCE_MS = 20_000;

/** What the fetch thread does for one lazy restore. A base is named by its folder. */
export interface FetchCalls {
  /** Resolves when these files are in the cache, verified. After a failure it can be called again. */
  download(fileIds: readonly string[]): Promise<void>;
  /** Moves these files to the front of the queue. */
  hurry(fileIds: readonly string[]): Promise<void>;
  /** Opens a base unless it is open. With `waiting`, it goes before all that nobody waits for. */
  open(base: BasePlan, waiting: boolean): Promise<LogIndex>;
  /** The same for an empty database. */
  openScratch(loan: DatabaseLoan, budget: DatabaseBudget, waiting: boolean): Promise<void>;
  /** Fetches the block that a read failed on. */
  fill(dir: string, hole: Hole): Promise<void>;
  /** Fetches every block that these reads need. */
  load(dir: string, reads: Reads): Promise<void>;
  /** Resolves when the thread no longer uses the base. */
  release(dir: string): Promise<void>;
  /** Resolves when the thread no longer uses any base or file. Every other call then fails. */
  stop(): Promise<void>;
}

export type ResultOf<M extends keyof FetchCalls> = Awaited<ReturnType<FetchCalls[M]>>;

export interface BasePlan {
  readonly loan: DatabaseLoan;
  readonly shard: StoredShard;
  readonly budget: DatabaseBudget;
}

export interface WantedFile {
  readonly file: StoredFile;
  readonly path: string;
  /** What is at `path`: the verified file, something that has to be checked, or nothing. */
  readonly local: 'whole' | 'unchecked' | 'missing';
}

export interface FetchSetup {
  readonly recipe: StoreRecipe;
  readonly files: readonly WantedFile[];
  readonly patienceMs: number;
  /** Shared memory, so that it is up to date for a caller that never yields. Indexed by `TALLY`. */
  readonly tally: Float64Array;
}

/** Bytes of whole files that were downloaded, found locally and are still to come, and of ranged reads. */
export const TALLY = { downloaded: 0, reused: 1, remote: 2, blocks: 3 } as const;

/** The first message of a restore. The rest go through its ports. */
export interface Connection {
  readonly setup: FetchSetup;
  /** Carries all requests, so they arrive in order, and the replies that are awaited. */
  readonly port: MessagePort;
  /** Carries the replies for a thread that is blocked. */
  readonly blockedPort: MessagePort;
  /** Rises with each reply on `blockedPort`, and every second while the fetch thread lives. */
  readonly bell: Int32Array;
}

export interface Request {
  readonly id: number;
  readonly method: keyof FetchCalls;
  readonly args: unknown[];
  readonly blocked: boolean;
}

export interface Reply {
  readonly id: number;
  readonly result?: unknown;
  readonly failure?: WorkerFailure;
}
