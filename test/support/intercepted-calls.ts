// What keygroups asks of RocksDB and of the file system, seen and steered from outside, as intercepted-store.ts
// does for a store. Only this thread's calls are seen, and only until the running test ends.
import fs from 'node:fs';
import { createRequire, syncBuiltinESMExports } from 'node:module';
import { onTestFinished } from 'vitest';

export const binding = createRequire(import.meta.url)('@nxtedition/rocksdb/binding.js');

type Call = (...args: any[]) => any;

/** Stands in for a function, which it gets as its first argument. */
type Interceptor = (real: Call, ...args: any[]) => unknown;

/**
 * For a function of the platform, such as `Atomics.notify`, and never for one of keygroups. Returns a function that
 * ends it early. Interceptions of one function must end in reverse order.
 */
export function intercept(owner: object, name: string, interceptor: Interceptor): () => void {
  const original: Call = Reflect.get(owner, name);
  const real = original.bind(owner);
  const install = (call: Call): void => {
    Reflect.set(owner, name, call);
    syncBuiltinESMExports();
  };
  let isOver = false;
  const end = (): void => {
    if (!isOver) install(original);
    isOver = true;
  };
  install((...args) => interceptor(real, ...args));
  onTestFinished(end);
  return end;
}

export function interceptFs(name: keyof typeof fs, interceptor: Interceptor): () => void {
  return intercept(fs, name, interceptor);
}

export function interceptFsPromises(name: keyof typeof fs.promises, interceptor: Interceptor): () => void {
  return intercept(fs.promises, name, interceptor);
}

/** `name` is that of a native function of the binding, such as `db_open`. */
export function interceptRocksDB(name: string, interceptor: Interceptor): () => void {
  return intercept(binding, name, interceptor);
}

/** How often these functions of the binding are called from now on, in all. */
export function countRocksDB(...names: string[]): { calls: number } {
  const count = { calls: 0 };
  for (const name of names) interceptRocksDB(name, (real, ...args) => (count.calls++, real(...args)));
  return count;
}

/** RocksDB cannot be made to fall behind on cue. Every database reports what is put in the result instead. */
export function reportedProperties(reported: Record<string, number> = {}): Record<string, number> {
  interceptRocksDB('db_get_property', (real, db, name: string) =>
    String(reported[name.replace('rocksdb.', '')] ?? real(db, name)),
  );
  return reported;
}

/** For `reportedProperties`: so many tables wait for a compaction that RocksDB would soon hold writes up. */
export const ABOUT_TO_STALL = Object.freeze({ 'num-files-at-level0': 15 });
