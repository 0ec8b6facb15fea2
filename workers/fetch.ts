import { parentPort, workerData } from 'node:worker_threads';
import { serve } from '../src/shards/remote/fetch-thread.js';

serve(parentPort!, workerData);
