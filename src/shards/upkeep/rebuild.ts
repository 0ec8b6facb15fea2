import { statfs } from 'node:fs/promises';
import { Cleanup } from '../../base/task-group.js';
import { KeyGroupsError } from '../../base/errors.js';
import { boundsOf } from '../../format/key-encoding.js';
import { hull, subtract, widthOf } from '../../format/key-groups.js';
import { Shard, type Layout } from '../layout.js';
import { LocalEngine } from '../local-engine.js';
import { type Keep, replaceEngine } from '../replace-engine.js';
import type { ShardWorkers } from '../workers.js';

/** Replaces a shard, or the pieces of one cell, by one shard that holds their live rows and nothing else. */
export async function rebuild(
  owner: Layout,
  pieces: readonly Shard[],
  workers: ShardWorkers,
  signal: AbortSignal,
): Promise<void> {
  const { site } = owner;
  await checkRoom(site.work, pieces);
  const [widest, ...others] = pieces.toSorted((a, b) => widthOf(b.range) - widthOf(a.range)) as [
    Shard,
    ...Shard[],
  ];
  const range = hull(pieces.map((piece) => piece.range));

  const build = async (keep: Keep): Promise<LocalEngine> => {
    const cleanup = new Cleanup();
    try {
      // 1. Open a draft on the files of the widest piece. They are shared, not copied.
      const cut = keep(widest.cut());
      const draft = await LocalEngine.open(site, { ...cut, range });
      cleanup.defer(() => draft.close());
      // 2. Cover its strays with range tombstones.
      const reach = hull([cut.range, ...[...cut.tables, ...cut.logs].map((file) => file.range)]);
      for (const strays of subtract(reach, cut.range)) draft.deleteRange(boundsOf(strays));
      // 3. Merge the other pieces in, on a worker thread.
      for (const piece of others) await workers.merge(new Shard(draft), piece, piece.range, signal);
      // 4. Compact all of that into one sorted run, which drops the tombstones and what they cover.
      const drafted = keep(draft.cutLiveFiles());
      await cleanup.run();
      return await LocalEngine.openCompacted(site, drafted, signal);
    } finally {
      await cleanup.run();
    }
  };
  await replaceEngine(owner, pieces, signal, build);
  pieces[0]!.strays = [];
}

/** A rebuild must not take the disk space that the shards in use need. */
async function checkRoom(dir: string, pieces: readonly Shard[]): Promise<void> {
  const { bavail, bsize } = await statfs(dir);
  const bytes = pieces.reduce((sum, { engine }) => sum + engine.stats().tableBytes, 0);
  const needed = (pieces.length > 1 ? 3 : 1.5) * bytes;
  if (bavail * bsize >= needed) return;
  const message = `Rebuilding a shard needs ${Math.ceil(needed / 2 ** 20)} MiB free in ${dir}; make room`;
  throw new KeyGroupsError('UNAVAILABLE', message);
}
