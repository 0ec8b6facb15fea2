import * as v from 'valibot';
import { Flag, type Schemas } from '../base/options.js';
import { invalid } from '../base/errors.js';
import type { Changelog } from './types.js';

/** The options of `openBackend` that concern changelogs. */
export interface ChangelogOptions {
  /** Records every change, so that checkpoints can be `light`. One for each operator of a job. Open the job first. */
  changelog?: Changelog | undefined;
  /** The changelog of `from`, if that is not `changelog`. It is only read. */
  fromChangelog?: Changelog | undefined;
  /** With no checkpoint to restore, take what `changelog` holds as the state, instead of trimming it away. */
  adoptChangelog?: boolean | undefined;
  /** Instead of failing with INEXACT, replay what there is to the changelog's end. */
  bestEffort?: boolean | undefined;
}

export interface ChangelogSettings {
  readonly changelog: Changelog | undefined;
  readonly fromChangelog: Changelog | undefined;
  readonly adopt: boolean;
  readonly bestEffort: boolean;
}

export const ChangelogSchema = v.custom<Changelog>(
  (given) => typeof (given as Changelog | undefined)?.connect === 'function',
  'a Changelog, such as fileChangelog(path)',
);

export const CHANGELOG_OPTIONS = {
  changelog: v.optional(ChangelogSchema),
  fromChangelog: v.optional(ChangelogSchema),
  adoptChangelog: Flag,
  bestEffort: Flag,
} satisfies Schemas<ChangelogOptions>;

/** Takes options that have passed `CHANGELOG_OPTIONS`. Undefined if they name no changelog. */
export function checkChangelogOptions(options: ChangelogOptions): ChangelogSettings | undefined {
  const { changelog, fromChangelog, adoptChangelog: adopt = false, bestEffort = false } = options;
  if (adopt && !changelog)
    throw invalid('adoptChangelog needs a changelog; pass the one to adopt as changelog');
  return changelog || fromChangelog ? { changelog, fromChangelog, adopt, bestEffort } : undefined;
}
