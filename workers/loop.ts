export { runLoop as default } from '../src/shards/workers.js';
