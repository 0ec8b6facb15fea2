// Makes a checkpoint of handles, or says why they are not one. Nothing here does I/O.
import {
  type CheckpointRecord,
  coverageFault,
  mergeOffsets,
  withEachOffsetOnce,
} from '../checkpoint/checkpoint.js';
import { FORMAT } from '../checkpoint/envelope.js';
import { type HandleRecord, isLight, objectsOf, parseHandle, sumOfSizes } from '../checkpoint/handle.js';
import type { Head } from '../checkpoint/head.js';
import type { Handle } from '../checkpoint/types.js';
import { describe, invalid } from '../base/errors.js';
import type { KeyGroupRange } from '../key-groups/range.js';

/** Sorts the handles by operator and range, so that a retry in another order makes the same checkpoint. */
export function assembleCheckpoint(given: readonly Handle[], job: Head, location: string): CheckpointRecord {
  if (!Array.isArray(given) || given.length === 0)
    throw invalid('commit takes an array of handles, one per backend');
  const handles = Array.from(given, parseHandle);
  const ids = new Set(handles.map((handle) => handle.checkpointId));
  if (ids.size > 1)
    throw invalid(`The handles are for checkpoints ${[...ids].join(', ')}; snapshot all under one id`);
  if (handles.some((handle) => handle.storeId !== job.storeId)) {
    throw invalid(`A handle was not uploaded to ${location}; give the backends the job's store`);
  }
  if (new Set(handles.map(isLight)).size > 1)
    throw invalid('Only some of the handles are light; pass the same `light` to every backend');
  checkCoverage(handles, job);
  checkKinds(handles);
  const order = (handle: HandleRecord): number => job.operators.indexOf(handle.operator);
  handles.sort((a, b) => order(a) - order(b) || a.range.start - b.range.start);
  return {
    format: FORMAT,
    storeId: job.storeId,
    id: handles[0]!.checkpointId,
    createdAt: Math.max(0, Math.floor(Date.now())),
    bytes: sumOfSizes(objectsOf(handles).values()),
    bytesUploaded: handles.reduce((sum, handle) => sum + handle.bytesUploaded, 0),
    keyGroups: job.keyGroups,
    offsets: mergeOffsets(handles),
    handles: withEachOffsetOnce(handles),
  };
}

/** Throws unless the handles, or backends, cover each operator's key groups exactly once. */
export function checkCoverage(
  owners: readonly { operator: string; keyGroups: number; range: KeyGroupRange }[],
  job: Head,
): void {
  const other = owners.find((owner) => owner.keyGroups !== job.keyGroups);
  if (other) {
    throw invalid(
      `A backend has ${other.keyGroups} key groups but the job has ${job.keyGroups}; open it with the job's`,
    );
  }
  const fault = coverageFault(owners, job.operators, job.keyGroups);
  if (fault)
    throw invalid(`Not a whole checkpoint: ${fault}; cover every operator's key groups exactly once`);
}

/** A rescale could bring any two backends of an operator together, so they must agree on what a name is. */
function checkKinds(handles: readonly HandleRecord[]): void {
  const kinds = new Map<string, string>();
  for (const { operator, states } of handles) {
    for (const { name, kind } of states) {
      const id = JSON.stringify([operator, name]);
      const other = kinds.get(id) ?? kind;
      if (other !== kind) {
        throw invalid(
          `${describe(name)} is ${other} state in one backend and ${kind} state in another; rename one`,
        );
      }
      kinds.set(id, kind);
    }
  }
}
