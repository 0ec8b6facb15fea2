import { it } from 'vitest';
import { killLoop } from '../../support/changelog/kill-loop.js';

it('loses and repeats nothing on a file log', () => killLoop(8), 600_000);
