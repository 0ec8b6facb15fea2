// Writes small rows without a pause, which the writer thread takes on. Its arguments are what to do, and a folder.
import { setImmediate, setTimeout } from 'node:timers/promises';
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
} else if (task === 'stick') {
  const job = await openJob({ store: options.store });
  const backend = await openBackend(options);
  // The thread falls asleep and is never woken, and minutes of waiting for it take a moment.
  const { notify, wait } = Atomics;
  let woken = false;
  Atomics.notify = (...args) => (woken = notify(...args) > 0 || woken);
  while (!woken) write(backend, 0, 20_000);
  await job.checkpoint([backend]);
  await setTimeout(100);
  let longWaits = 0;
  Atomics.notify = () => 0;
  Atomics.wait = (array, at, value, ms) => wait(array, at, value, ms > 1000 ? (longWaits++, 100) : ms);
  const report = {};
  try {
    write(backend, 20_000, 100_000);
  } catch ({ code, message }) {
    Object.assign(report, { code, message });
  }
  report.checkpoint = await job.checkpoint([backend]).catch(({ code }) => code);
  await backend.close();
  const reopened = await openBackend(options);
  const count = () => [...reopened.value('v').entries()].length;
  report.restored = count();
  write(reopened, 20_000, 100_000);
  await job.checkpoint([reopened]);
  console.log(JSON.stringify({ ...report, afterwards: count(), longWaits }));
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
