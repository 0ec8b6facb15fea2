// Writes small rows without a pause, which the writer thread takes on. Its arguments are what to do, and a folder.
import { setImmediate } from 'node:timers/promises';
import { Worker, parentPort } from 'node:worker_threads';
import { openBackend, openJob } from 'keygroups';

const [task, folder] = process.argv.slice(2);
const options = { store: `${folder}/store`, dir: `${folder}/local`, shards: 1, memoryBytes: 2 ** 27 };

function write(backend, from, to) {
  for (let key = from; key < to; key++) backend.value('v').set(key, 'a value');
}

if (task === 'fail') {
  // Under a limit on the size of files. The first failures may come before the thread has started.
  const job = await openJob({ store: options.store });
  const report = {};
  while (!report.fromThread) {
    const backend = await openBackend(options);
    write(backend, 0, 10);
    await job.checkpoint([backend]);
    try {
      write(backend, 10, Infinity);
    } catch ({ code, message, cause }) {
      Object.assign(report, { code, namesPath: message.includes(`failed in ${folder}`), fromThread: !cause });
    }
    report.checkpoint = await job.checkpoint([backend]).catch(({ code }) => code);
    await backend.close();
  }
  const backend = await openBackend(options);
  console.log(JSON.stringify({ ...report, restored: [...backend.value('v').entries()].length }));
} else if (task === 'terminate') {
  const owner = new Worker(new URL(import.meta.url), { argv: ['go on', folder] });
  owner.once('message', () => void owner.terminate());
} else {
  const backend = await openBackend(options);
  for (let round = 0; round < 40 || task === 'go on'; round++) {
    await setImmediate();
    if (round === 40) parentPort.postMessage('writing');
    write(backend, 8192 * round, 8192 * (round + 1));
  }
  if (task === 'exit') process.exit();
  if (task === 'close') await backend.close();
}
