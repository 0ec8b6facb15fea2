/** What went wrong, divided by what the caller does next. Later releases may add codes. */
export type ErrorCode =
  | 'INVALID'
  | 'NOT_FOUND'
  | 'SUPERSEDED'
  | 'FENCED'
  | 'BUSY'
  | 'UNAVAILABLE'
  | 'CORRUPT'
  | 'INEXACT'
  | 'CODEC'
  | 'HANDLER'
  | 'NOT_OWNER'
  | 'UNSUPPORTED'
  | 'CLOSED'
  | 'INTERNAL';

const DETAILS = ['snapshotId', 'advertise', 'topic', 'partition', 'offset'] as const;

/** Everything that keygroups throws, except that an aborted call rejects with its signal's reason. */
export class KeyGroupsError extends Error {
  override readonly name = 'KeyGroupsError';
  readonly code: ErrorCode;
  /** If a light checkpoint was refused: the checkpoint that can be restored without its changelog. */
  declare readonly snapshotId?: number;
  /** With NOT_OWNER: how to reach the member that owns the key, if it has said. */
  declare readonly advertise?: string;
  /** With HANDLER: the partition, and the topic and offset of the message if there was one. */
  declare readonly topic?: string;
  declare readonly partition?: number;
  declare readonly offset?: bigint;

  constructor(
    code: ErrorCode,
    message: string,
    options?: { cause?: unknown } & { [Name in (typeof DETAILS)[number]]?: KeyGroupsError[Name] | undefined },
  ) {
    super(message, options);
    this.code = code;
    for (const name of DETAILS)
      if (options?.[name] !== undefined) Object.assign(this, { [name]: options[name] });
  }
}

export function invalid(message: string): KeyGroupsError {
  return new KeyGroupsError('INVALID', message);
}

export function backendClosed(dir?: string): KeyGroupsError {
  return new KeyGroupsError('CLOSED', `The backend${dir ? ` in ${dir}` : ''} is closed; open a new one`);
}

export function hasCode(error: unknown, ...codes: string[]): boolean {
  return codes.includes((error as { code?: string } | null | undefined)?.code ?? '');
}

/** For `catch`: a file that does not exist gives undefined. */
export function ifMissing(error: unknown): undefined {
  if (hasCode(error, 'ENOENT')) return undefined;
  throw error;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : describe(error);
}

/** A short rendering of any value for a message. It never throws and never runs the value's code. */
export function describe(value: unknown): string {
  if (typeof value === 'string') return JSON.stringify(value.length > 80 ? `${value.slice(0, 80)}…` : value);
  if (typeof value === 'bigint') return `${value}n`;
  if (typeof value === 'function') return 'a function';
  if (value instanceof Uint8Array) return `${value.length} bytes`;
  if (Array.isArray(value)) return 'an array';
  if (typeof value === 'object' && value !== null) return 'an object';
  return String(value as number | boolean | symbol | null | undefined);
}

const WRONG_PATH = ['EACCES', 'EPERM', 'EROFS', 'EISDIR', 'EEXIST', 'ENAMETOOLONG', 'ELOOP'];
const BUGS = ['AssertionError', 'TypeError', 'RangeError', 'ReferenceError'];
const REPORT_IT = 'this is a bug in keygroups, so please report it';

/** For a state that our own code should have made impossible. */
export function internal(message: string): KeyGroupsError {
  return new KeyGroupsError('INTERNAL', `${message}; ${REPORT_IT}`);
}

const foreignErrors = new WeakSet<object>();

/**
 * Marks what a user's store, changelog or client threw, so that `typed` does not take it for a bug of ours.
 * `fetch`, for one, reports a network failure as a TypeError.
 */
export function foreign(error: unknown): unknown {
  if (typeof error === 'object' && error !== null) foreignErrors.add(error);
  return error;
}

/**
 * Gives any failure a code. `doing` completes "Could not …". Once `signal` is aborted, its reason
 * stands for whatever failed.
 */
export function typed(error: unknown, doing: string, signal?: AbortSignal): unknown {
  if (signal?.aborted) return signal.reason;
  if (error instanceof KeyGroupsError) return error;
  const [code, remedy] = classify(error);
  return new KeyGroupsError(code, `Could not ${doing}: ${messageOf(error)}; ${remedy}`, { cause: error });
}

/** Runs `work` unless `signal` is aborted, and fails as `typed` says. */
export async function withTypedErrors<T>(
  doing: string,
  signal: AbortSignal | undefined,
  work: () => Promise<T>,
): Promise<T> {
  try {
    signal?.throwIfAborted();
    return await work();
  } catch (error) {
    throw typed(error, doing, signal);
  }
}

function classify(error: unknown): [ErrorCode, remedy: string] {
  if (hasCode(error, 'ENOTDIR')) return ['INVALID', 'check the path: a file is where a directory should be'];
  if (hasCode(error, ...WRONG_PATH, 'ERR_INVALID_ARG_VALUE'))
    return ['INVALID', 'check the path and its permissions'];
  const remedy = shortageRemedy(error);
  if (remedy) return ['UNAVAILABLE', remedy];
  return isBug(error) ? ['INTERNAL', REPORT_IT] : ['UNAVAILABLE', 'retry later'];
}

export function isBug(error: unknown): boolean {
  if (!(error instanceof Error) || foreignErrors.has(error) || shortageRemedy(error)) return false;
  // RocksDB's binding refuses a wrong argument with a plain Error that names the native call.
  return BUGS.includes(error.name) || error.message.endsWith(' failed!');
}

/** RocksDB blames direct I/O, which we never ask for, when a file that would not open does so at the second try. */
const OUT_OF_FILES = /too many open files|\bE[MN]FILE\b|Direct I\/O is not supported/i;

/** What to do if the machine has run out of something. RocksDB and V8 say so only in their messages. */
export function shortageRemedy(error: unknown): string | undefined {
  const message = messageOf(error);
  if (hasCode(error, 'ENOSPC', 'EDQUOT')) return 'free some disk space and retry';
  if (hasCode(error, 'EMFILE', 'ENFILE') || OUT_OF_FILES.test(message))
    return 'raise the limit on open files (ulimit -n), or use fewer shards';
  if (/allocation failed|failed to allocate/i.test(message)) return 'free some memory, or lower memoryBytes';
  return undefined;
}
