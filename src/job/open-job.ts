import * as v from 'valibot';
import {
  CheckedLater,
  choice,
  integer,
  Name,
  parseOptions,
  type Schemas,
  SHARED_OPTIONS,
  Signal,
} from '../base/options.js';
import { type Head, readHead } from '../checkpoint/head.js';
import { Liveness } from '../checkpoint/liveness.js';
import { epochOf, IDS_PER_EPOCH, nonce } from '../checkpoint/names.js';
import { findCheckpoint } from '../checkpoint/read.js';
import { describe, invalid, typed } from '../base/errors.js';
import { DEFAULT_KEY_GROUPS, MAX_KEY_GROUPS } from '../key-groups/range.js';
import { resolveStore } from '../store/location.js';
import type { ObjectStore } from '../store/object-store.js';
import { claimEpoch, fenced, publishHead } from './epoch.js';
import { assertCanFence } from './fencing-probe.js';
import { StoreJob } from './job.js';
import type { Job, JobOptions } from './types.js';

export const DEFAULT_RETAIN = 3;
export const MAX_RETAIN = 1000;

/** Becomes the store's one writer, and fences every earlier job. */
export async function openJob(options: JobOptions): Promise<Job> {
  const settings = checkOptions(options);
  const { signal } = settings;
  const store = resolveStore(options.store);
  try {
    // A mistake in the options, or a store that this release cannot use, must not fence a running job.
    const before = await readHead(store, signal);
    await checkRemovedOperators(store, settings);
    const known = await Liveness.read(store, headFor(store, 0, before, settings), undefined, signal);
    await assertCanFence(store, signal);
    const epoch = await claimEpoch(store, epochOf(before?.id ?? 0), signal);

    // Read the head again: the previous job could still commit until we claimed the epoch.
    const previous = await readHead(store, signal);
    const head = headFor(store, epoch * IDS_PER_EPOCH, previous, settings);
    if (previous && previous.id >= head.id) throw fenced(store);
    await checkRemovedOperators(store, settings);
    const liveness = await Liveness.read(store, head, known, signal);
    await publishHead(store, head, signal);
    return new StoreJob(store, liveness);
  } catch (error) {
    throw typed(error, `open a job in ${store.location}`, signal);
  }
}

const JOB_OPTIONS = {
  store: CheckedLater,
  keyGroups: v.optional(integer(1, MAX_KEY_GROUPS)),
  retain: v.optional(integer(1, MAX_RETAIN)),
  operators: v.optional(
    v.pipe(
      v.array(Name, 'an array of one or more different names'),
      v.check(
        (names) => names.length > 0 && new Set(names).size === names.length,
        'an array of one or more different names',
      ),
    ),
  ),
  onOperatorRemoved: choice('drop', 'fail'),
  signal: Signal,
} satisfies Schemas<JobOptions>;

function checkOptions(options: JobOptions): Omit<JobOptions, 'store'> {
  const settings = parseOptions('options', options, JOB_OPTIONS, SHARED_OPTIONS);
  // In an object that is not also a backend's, `operator` is a slip for `operators`.
  if ('operator' in options && !('dir' in options) && !settings.operators)
    throw invalid('options cannot have the field "operator"; did you mean "operators"?');
  settings.signal?.throwIfAborted();
  return settings;
}

/** Under `onOperatorRemoved: 'fail'`, refuses a job whose first checkpoint would drop an operator's state. */
async function checkRemovedOperators(store: ObjectStore, options: Omit<JobOptions, 'store'>): Promise<void> {
  if (options.onOperatorRemoved !== 'fail') return;
  const { head, checkpoint } = await findCheckpoint(store, undefined, options.signal);
  const kept = options.operators ?? head?.operators ?? [];
  const removed = checkpoint?.handles.find(
    ({ operator, states }) => states.length > 0 && !kept.includes(operator),
  );
  if (!removed) return;
  throw invalid(
    `Operator ${describe(removed.operator)} has state in ${store.location} but is not among the operators; ` +
      "add it to operators, or give its state up with onOperatorRemoved: 'drop'",
  );
}

function headFor(
  store: ObjectStore,
  id: number,
  previous: Head | undefined,
  options: Omit<JobOptions, 'store'>,
): Head {
  const keyGroups = options.keyGroups ?? previous?.keyGroups ?? DEFAULT_KEY_GROUPS;
  if (previous && previous.keyGroups !== keyGroups) {
    throw invalid(
      `The job in ${store.location} has ${previous.keyGroups} key groups but keyGroups is ${keyGroups}; the number cannot change in place, so use \`keygroups copy --key-groups\``,
    );
  }
  return {
    id,
    storeId: previous?.storeId ?? nonce(),
    keyGroups,
    retain: options.retain ?? previous?.retain ?? DEFAULT_RETAIN,
    operators: [...(options.operators ?? previous?.operators ?? ['default'])],
    checkpoints: previous?.checkpoints ?? [],
  };
}
