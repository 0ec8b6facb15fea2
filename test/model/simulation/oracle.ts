// What must hold of the store at every moment. It reads the stored bytes itself, not through the engine.
import assert from 'node:assert/strict';

interface HeadBody {
  id: number;
  retain: number;
  missing?: string[];
  checkpoints: { id: number; snapshotId?: number }[];
}

const padded = (id: number): string => String(id).padStart(16, '0');

export class Oracle {
  readonly objects: Map<string, Buffer>;
  /** The ids that some job was told it committed, and whether each is light. */
  readonly acknowledged = new Map<number, boolean>();
  /** The objects that the schedule has made the store lose. */
  readonly lost = new Set<string>();
  readonly #unverified = new Set<number>();
  readonly #needs = new Map<number, string[]>();

  constructor(objects: Map<string, Buffer>) {
    this.objects = objects;
  }

  get retained(): number[] {
    return this.#head()?.body.checkpoints.map(({ id }) => id) ?? [];
  }

  /** The data that retained checkpoints need, and that is still there. */
  get liveData(): string[] {
    return this.retained
      .flatMap((id) => this.#needsOf(id))
      .filter((name) => name.startsWith('data/') && !this.lost.has(name));
  }

  lose(name: string): void {
    this.lost.add(name);
    this.objects.delete(name);
  }

  /** The lost objects that this checkpoint, or the snapshot that it builds on, needs. */
  lostOf({ id, snapshotId = id }: { id: number; snapshotId?: number | undefined }): string[] {
    return (this.#needs.get(snapshotId) ?? []).filter((name) => this.lost.has(name));
  }

  /**
   * The retained checkpoints lack only what was lost, none is built on what is known to be lost, and an acknowledged
   * one has only ever made way for later ones.
   */
  check(): void {
    const head = this.#head();
    const ids = this.retained;
    for (const id of ids) {
      for (const name of this.#needsOf(id))
        assert(this.objects.has(name) || this.lost.has(name), `checkpoint ${id} lost ${name}`);
    }
    const added = head?.body.checkpoints.find(({ id }) => id === head.body.id);
    for (const name of head?.body.missing ?? []) {
      assert(this.lost.has(name), `${name} is said to be missing`);
      assert(!added || !this.lostOf(added).includes(name), `checkpoint ${added?.id} was built on ${name}`);
    }
    for (const { id, snapshotId = id } of head?.body.checkpoints ?? [])
      assert(ids.includes(snapshotId), `checkpoint ${id} lost its snapshot`);
    for (const [id, light] of this.acknowledged) {
      // Only later snapshots replace a snapshot, and only checked ones a checked one.
      const later = head!.body.checkpoints.filter(
        (other) =>
          other.id > id &&
          (light ||
            (other.snapshotId === undefined &&
              (this.#unverified.has(id) || !this.#unverified.has(other.id)))),
      );
      const expired = later.length >= head!.body.retain;
      assert(
        ids.includes(id) || expired,
        `checkpoint ${id} was acknowledged, but the head has [${ids.join()}]`,
      );
    }
  }

  checkNoGarbage(): void {
    const head = this.#head()!;
    const needed = new Set([head.name, ...head.body.checkpoints.flatMap(({ id }) => this.#needsOf(id))]);
    const garbage = [...this.objects.keys()].filter(
      (name) => !needed.has(name) && !name.startsWith('epochs/'),
    );
    assert.deepEqual(garbage, [], 'collection left garbage');
  }

  /** Whether a job newer than the one that gave out this id has taken its epoch. */
  isFenced(id: number): boolean {
    return this.objects.has(`epochs/${padded(Math.floor(id / 1e9) + 1)}`);
  }

  #head(): { name: string; body: HeadBody } | undefined {
    const name = [...this.objects.keys()]
      .filter((key) => key.startsWith('heads/'))
      .sort()
      .at(-1);
    if (name === undefined) return undefined;
    return { name, body: (JSON.parse(String(this.objects.get(name))) as { body: HeadBody }).body };
  }

  #needsOf(id: number): string[] {
    const record = `checkpoints/${padded(id)}`;
    if (!this.#needs.has(id)) {
      const text = String(this.objects.get(record));
      if (text.includes('"unverified":true')) this.#unverified.add(id);
      this.#needs.set(id, [record, ...(text.match(/data\/[\w.-]+/g) ?? [])]);
    }
    return this.#needs.get(id)!;
  }
}
