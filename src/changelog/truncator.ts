import { publish } from '../base/diagnostics.js';
import { typed } from '../base/errors.js';
import { isSnapshot, marksOf } from '../format/checkpoint.js';
import { type ChangelogMark, lowestOffsets, partitionKey } from '../format/handle.js';
import { isFenced, listIds, readCheckpointRecord, readHead } from '../format/head.js';
import type { ObjectStore } from '../store/object-store.js';
import type { Connection } from './connection.js';

/**
 * Drops the start of a changelog once no checkpoint needs it.
 *
 * It keeps what any record under `checkpoints/` needs. A head may be one that was never acknowledged, and may
 * lack a checkpoint that is still needed. A record is deleted only by a job's collector, once it has expired for
 * good.
 *
 * For the checkpoints to come, and those that a listing misses, it goes no further than the head's latest snapshot.
 * None of them lies below that (job/commit.ts), unless a fenced job wrote the head, or the changelog has
 * lost its end since. To rule the second out, the snapshot must have our writer's id, which changes at such a loss.
 */
export class Truncator {
  readonly #connection: Connection;
  readonly #store: ObjectStore;
  readonly #writerId: () => string;
  /** By checkpoint id, its marks for this changelog. */
  #marks = new Map<number, readonly ChangelogMark[]>();
  /** By partition. */
  readonly #truncatedTo = new Map<number, number>();
  #lightBarriers = 0;
  #used = false;
  #failed = false;
  #running: Promise<void> | undefined;

  constructor(connection: Connection, store: ObjectStore, writerId: () => string) {
    this.#writerId = writerId;
    this.#connection = connection;
    this.#store = store;
  }

  /**
   * Only a committed snapshot frees anything, and we are not told when that happens. So a pass runs at the
   * snapshot's barrier, at the 1st, 2nd, 4th, 8th… light one after it, and at the first after a failed pass.
   */
  afterBarrier(light: boolean): void {
    this.#used = true;
    const count = (this.#lightBarriers = light ? this.#lightBarriers + 1 : 0);
    if (this.#failed || (count & (count - 1)) === 0) this.#running ??= this.#pass();
  }

  async close(): Promise<void> {
    await this.#running;
    if (this.#used) await this.#pass();
  }

  async #pass(): Promise<void> {
    this.#failed = false;
    try {
      const head = await readHead(this.#store);
      const latest = head?.checkpoints.findLast(isSnapshot);
      if (!head || !latest || (await isFenced(this.#store, head.id))) return;
      await this.#readMarks(new Set([latest.id, ...(await listIds(this.#store, 'checkpoints'))]));
      const ours = this.#marks.get(latest.id)!.find(({ writer }) => writer === this.#writerId());
      if (!ours) return;
      const lowest = lowestOffsets([...this.#marks.values()].flat());
      for (const { partition } of ours.positions) {
        const needed = lowest.get(partitionKey(this.#connection.id!, partition))!;
        if (needed === this.#truncatedTo.get(partition)) continue;
        await this.#connection.truncate(partition, needed);
        this.#truncatedTo.set(partition, needed);
      }
    } catch (cause) {
      this.#failed = true;
      const where = this.#connection.location;
      const error = typed(cause, `truncate ${where}`);
      publish('keygroups:background-error', { task: 'truncate', where, error });
    } finally {
      this.#running = undefined;
    }
  }

  async #readMarks(ids: Iterable<number>): Promise<void> {
    const marks = new Map<number, readonly ChangelogMark[]>();
    for (const id of ids) {
      const found = this.#marks.get(id) ?? marksOf(await readCheckpointRecord(this.#store, id));
      marks.set(
        id,
        found.filter((mark) => mark.log === this.#connection.id),
      );
    }
    this.#marks = marks;
  }
}
