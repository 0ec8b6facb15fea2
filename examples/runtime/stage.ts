import { type Assignment, type Key, subtaskOf } from 'keygroups';
import type { SubtaskProcess } from './subtask-process.js';

/** With this many records held back, the source waits too. */
const MAX_HELD = 100_000;

/** Key groups that are changing hands. */
interface Move {
  readonly next: Assignment;
  /** Sends of the records of those groups, in their order. */
  readonly held: (() => Promise<unknown>)[];
  readonly ended: Promise<unknown>;
  recordsHeld: number;
  recordsSent: number;
}

/** An operator's subtasks, and which of them owns each key group. */
export class Stage<T> {
  readonly operator: string;
  readonly module: URL;
  readonly subtasks: SubtaskProcess<T>[] = [];
  #assignment: Assignment;
  #move: Move | undefined;

  constructor(operator: string, module: URL, assignment: Assignment) {
    this.operator = operator;
    this.module = module;
    this.#assignment = assignment;
  }

  get assignment(): Assignment {
    return this.#assignment;
  }

  /** Gives each subtask its records by key. Those of a key group that is moving follow when it has arrived. */
  async send<R>(
    records: readonly R[],
    keyOf: (record: R) => Key,
    deliver: (subtask: SubtaskProcess<T>, records: R[]) => Promise<unknown>,
  ): Promise<void> {
    const sendAll = async (some: readonly R[]): Promise<void> => {
      await Promise.all(
        this.route(some, keyOf).flatMap((batch, index) =>
          batch.length > 0 ? [deliver(this.subtasks[index]!, batch)] : [],
        ),
      );
    };
    const move = this.#move;
    if (!move) return sendAll(records);

    const moving: R[] = [];
    const staying: R[] = [];
    for (const record of records) {
      const key = keyOf(record);
      (subtaskOf(key, move.next) === subtaskOf(key, this.#assignment) ? staying : moving).push(record);
    }
    move.held.push(() => sendAll(moving));
    move.recordsHeld += moving.length;
    move.recordsSent += staying.length;
    await sendAll(staying);
    if (move.recordsHeld > MAX_HELD) await move.ended;
  }

  /** Divides records among the subtasks by key, in their order. */
  route<R>(records: readonly R[], keyOf: (record: R) => Key): R[][] {
    const batches = this.subtasks.map((): R[] => []);
    for (const record of records) batches[subtaskOf(keyOf(record), this.#assignment)]!.push(record);
    return batches;
  }

  /** Holds back the records of the key groups that `next` moves, from this call until they have `arrived`. */
  async moveTo(
    next: Assignment,
    arrived: Promise<unknown>,
  ): Promise<Pick<Move, 'recordsHeld' | 'recordsSent'>> {
    const ended = arrived.then(async () => {
      const leaving = this.subtasks.splice(Math.max(...next) + 1);
      this.#assignment = next;
      this.#move = undefined;
      await Promise.all(move.held.map((send) => send()));
      await Promise.all(leaving.map((subtask) => subtask.kill()));
    });
    const move: Move = { next, held: [], ended, recordsHeld: 0, recordsSent: 0 };
    this.#move = move;
    await ended;
    return move;
  }
}
