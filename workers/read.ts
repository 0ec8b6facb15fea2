export { runReads as default } from '../src/rocksdb/background-reads.js';
