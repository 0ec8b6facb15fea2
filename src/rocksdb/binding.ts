// The native functions of @nxtedition/rocksdb 12.2.12, which is pinned because they change between
// releases. They are called directly: the package's abstract-level wrapper keeps every batch and
// iterator alive until the database closes. Nothing here checks that a database is open, and a call on
// a closed one is a segmentation fault, so only database.ts may call them.
//
// Only db_open and db_close are asynchronous, and both pass every failure to their callback. db_get_many is
// left out: on a damaged block it throws an uncaught exception and never calls back.
import { createRequire } from 'node:module';
import { KeyGroupsError, messageOf, shortageRemedy, typed } from '../base/errors.js';

export type NativeDatabase = { readonly native: 'database' };
export type NativeBatch = { readonly native: 'batch' };
export type NativeIterator = { readonly native: 'iterator' };

/** `rows` holds a key, its value, the next key, and so on. */
export interface Rows {
  rows: Buffer[];
  finished: boolean;
}

type Callback = (error: Error | null) => void;

/** A missing key is undefined. One left out because of `highWaterMarkBytes` is null. */
export type Found<Bytes = Uint8Array> = Bytes | undefined | null;

export interface Binding {
  db_init(locationOrHandle: string | bigint): NativeDatabase;
  db_open(db: NativeDatabase, options: object, callback: Callback): void;
  db_close(db: NativeDatabase, callback: Callback): void;
  db_get_handle(db: NativeDatabase): bigint;
  db_get_latest_sequence(db: NativeDatabase): number;
  db_get_property(db: NativeDatabase, name: string): string;
  db_get_many_sync(db: NativeDatabase, keys: Uint8Array[], options?: object): Found<Buffer>[];
  db_clear(db: NativeDatabase, bounds: { gte: Uint8Array; lt: Uint8Array }): void;
  db_query(db: NativeDatabase, options: object): Rows;
  iterator_init(db: NativeDatabase, options: object): NativeIterator;
  iterator_seek(iterator: NativeIterator, target: Uint8Array): void;
  iterator_nextv_sync(iterator: NativeIterator, count: number): Rows;
  iterator_close(iterator: NativeIterator): void;
  batch_init(): NativeBatch;
  batch_put(batch: NativeBatch, key: Uint8Array, value: Uint8Array): void;
  batch_del(batch: NativeBatch, key: Uint8Array): void;
  batch_write(db: NativeDatabase, batch: NativeBatch): void;
  batch_clear(batch: NativeBatch): void;
}

let loaded: Binding | undefined;

/** Loads on first use, so that key groups, jobs and plans work on any platform. */
export function loadBinding(): Binding {
  try {
    return (loaded ??= createRequire(import.meta.url)('@nxtedition/rocksdb/binding.js') as Binding);
  } catch (cause) {
    if (shortageRemedy(cause)) throw typed(cause, 'load RocksDB');
    throw new KeyGroupsError(
      'UNSUPPORTED',
      `RocksDB does not load on ${process.platform}-${process.arch} (${messageOf(cause).split('\n')[0]}); ` +
        'it needs linux-x64 with glibc 2.34 (not Alpine), GLIBCXX_3.4.30 and a CPU with BMI2, or macOS 13.4 on arm64, ' +
        'and an install without --omit=optional',
      { cause },
    );
  }
}
