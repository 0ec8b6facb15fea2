// All that the command may know of what a Kafka job has stored. It imports nothing else of the runtime.
export { copyPointer, expectState } from './runtime/partition-stores.js';
export { storedSource } from './runtime/source-record.js';
