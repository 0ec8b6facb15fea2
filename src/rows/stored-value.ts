// The values that RocksDB holds:
//
//   | 0 | payload |
//   | 1 | deadline: f64 BE | payload |
//
// The payload is what the state's codec made; a timer has none. Other first bytes are free for later use.

/** The largest payload that is accepted. */
export const MAX_VALUE_BYTES = 64 * 2 ** 20;

/** The deadline of a value that does not expire. */
export const NEVER = Infinity;

export function storedLength(payload: Uint8Array, deadline: number): number {
  return (deadline === NEVER ? 1 : 9) + payload.length;
}

export function writeValue(target: Buffer, at: number, payload: Uint8Array, deadline: number): void {
  if (deadline === NEVER) {
    target[at] = 0;
    target.set(payload, at + 1);
  } else {
    target[at] = 1;
    target.set(payload, target.writeDoubleBE(deadline, at + 1));
  }
}

export function deadlineOf(source: Buffer, at: number): number {
  return source[at] === 0 ? NEVER : source.readDoubleBE(at + 1);
}

export function payloadAt(source: Buffer, at: number): number {
  return at + (source[at] === 0 ? 1 : 9);
}
