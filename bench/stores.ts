import { randomUUID } from 'node:crypto';
import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { type ObjectStore, directoryStore, s3Store } from 'keygroups';
import { beforeInterrupt } from './measure.js';

export interface BenchStore {
  readonly store: ObjectStore;
  /** Deletes what the benchmark stored. Ctrl-C does that too. */
  readonly remove: () => Promise<void>;
}

/** A store of its own below `location`, which is a directory or an `s3://` URL. */
export function freshStore(location: string): BenchStore {
  const name = `keygroups-bench-${randomUUID()}`;
  const [, bucket, parent] = /^s3:\/\/([^/]+)(.*)$/i.exec(location) ?? [];
  if (bucket === undefined && /^s3:|:\/\//i.test(location))
    throw new Error(`--store takes a directory or s3://bucket/prefix, not ${location}`);
  const store = bucket
    ? s3Store({ bucket, prefix: `${parent}/${name}` })
    : directoryStore(join(location, name));
  const remove = (): Promise<void> =>
    bucket ? empty(store) : rm(store.location, { recursive: true, force: true });
  return { store, remove: beforeInterrupt(remove) };
}

export async function empty(store: ObjectStore): Promise<void> {
  for (const folder of ['data', 'checkpoints', 'heads', 'epochs']) {
    const names: string[] = [];
    for await (const { name } of store.list(folder)) names.push(name);
    await store.delete(names);
  }
}
