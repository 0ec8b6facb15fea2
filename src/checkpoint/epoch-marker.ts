import type { ObjectStore } from '../store/object-store.js';
import { readObject } from '../store/read-object.js';
import { epochName, epochOf } from './names.js';

/** The content of a marker, or undefined if there is none. */
export function readMarker(
  store: ObjectStore,
  name: string,
  signal?: AbortSignal,
): Promise<Buffer | undefined> {
  return readObject(store, name, { maxBytes: 1024, signal });
}

/** Whether a later job has opened than the one that gave out this id. job/epoch.ts has the protocol. */
export async function isFenced(store: ObjectStore, id: number, signal?: AbortSignal): Promise<boolean> {
  return (await readMarker(store, epochName(epochOf(id) + 1), signal)) !== undefined;
}
