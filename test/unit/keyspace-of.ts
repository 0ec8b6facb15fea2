import type { Backend } from 'keygroups';
import type { Keyspace } from '../../src/rows/keyspace.js';

/** For tests of what lies under a backend's state. */
export function keyspaceOf(backend: Backend): Keyspace {
  return Reflect.get(backend.storedRows('any', 'value'), 'keyspace');
}
