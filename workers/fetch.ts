import { parentPort, workerData } from 'node:worker_threads';
import { serve } from '../src/shards/remote/thread/serve.js';

serve(parentPort!, workerData);
