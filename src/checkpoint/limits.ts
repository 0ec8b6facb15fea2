/** How many checkpoints may wait for a store or a changelog that hangs. Each holds its offsets and `meta`. */
export const MAX_WAITING_CHECKPOINTS = 256;
