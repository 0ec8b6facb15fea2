import { checkOptional } from '../base/arguments.js';
import { describe, invalid } from '../base/errors.js';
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

/** Undefined if the options name no changelog. */
export function checkChangelogOptions(options: ChangelogOptions): ChangelogSettings | undefined {
  const { changelog, fromChangelog, adoptChangelog: adopt = false, bestEffort = false } = options;
  for (const [name, given] of Object.entries({ changelog, fromChangelog })) {
    if (given !== undefined && typeof given?.connect !== 'function')
      throw invalid(`${name} must be a Changelog, such as fileChangelog(path), not ${describe(given)}`);
  }
  checkOptional('adoptChangelog', adopt, 'boolean');
  checkOptional('bestEffort', bestEffort, 'boolean');
  if (adopt && !changelog)
    throw invalid('adoptChangelog needs a changelog; pass the one to adopt as changelog');
  return changelog || fromChangelog ? { changelog, fromChangelog, adopt, bestEffort } : undefined;
}
