import type { Damage } from '../admin/audit.js';

export function describeDamage({ object, fault, checkpoints }: Damage): string {
  return `${object} ${fault}; it affects ${checkpoints.join(', ') || 'no checkpoint'}`;
}
