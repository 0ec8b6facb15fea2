// Lists the output that waits in a Kafka job's checkpoints, and takes records out of it.
import { isUtf8 } from 'node:buffer';
import { describe, invalid, KeyGroupsError } from '../../base/errors.js';
import { isSnapshot } from '../../format/checkpoint.js';
import { reviewOutput, type WaitingRecord } from '../../kafka/stored-job.js';
import { assertForced, assertWhole, sourcesOf, unloggedNote } from '../choose.js';
import { append, type Call, CHANGELOG, type Definition, FORCE, option } from '../command.js';
import { tagged } from '../tagged-json.js';
import { jsonText } from '../terminal.js';

export const output: Definition = {
  summary: "list a Kafka job's waiting output, or set some aside",
  description:
    'Print the emitted records that wait in the latest checkpoint, as JSON lines. With --force, print only those ' +
    'that are set aside, which the job will not send, and commit a new checkpoint, which fences any running job.',
  examples: [
    'output s3://bucket/jobs/orders',
    'output s3://bucket/jobs/orders --partition 3 --set-aside 17.2 --force > aside.jsonl',
    'output s3://bucket/jobs/orders --assume unsent --force',
  ],
  options: [
    option('--set-aside <id>', 'this record; it can be repeated', append),
    option('--set-aside-topic <name>', 'every record for this topic; it can be repeated', append),
    option(
      '--assume <what>',
      'if Kafka has forgotten what was sent: skip the records that may have been, or send them',
    ).choices(['sent', 'unsent']),
    FORCE,
    CHANGELOG,
  ],
  run: reviewAll,
};

async function reviewAll(call: Call): Promise<void> {
  const { places, options, terminal } = call;
  const { setAside = [], setAsideTopic = [], assume } = options;
  const isChange = setAside.length > 0 || setAsideTopic.length > 0 || assume !== undefined;
  if (setAside.length > 0 && places.length > 1)
    throw invalid('Each partition numbers its own records; give --partition with --set-aside');
  if (isChange) assertForced(call);
  const partitions = await sourcesOf(call);
  // It only ever takes the latest. The commits that may follow a snapshot leave no output waiting.
  for (const stored of partitions)
    if (isChange || !isSnapshot(stored.checkpoint)) assertWhole(stored, { force: true });

  const unmatched = new Set([...setAside, ...setAsideTopic]);
  for (const stored of partitions) {
    // A record is printed before the commit that takes it out, so that a failure cannot lose it.
    const review = async (record: WaitingRecord): Promise<boolean> => {
      const { id, topic, maybeSent } = record;
      const isPicked =
        setAside.includes(id) || setAsideTopic.includes(topic) || (assume === 'sent' && maybeSent);
      if (isPicked) for (const name of [id, topic]) unmatched.delete(name);
      if (isPicked || !isChange) await terminal.write([`${lineOf(record, stored.partition)}\n`]);
      return isPicked;
    };
    const checkpoint = await reviewOutput(stored, review, { noneIsSent: assume !== undefined });
    if (!checkpoint) continue;
    terminal.note(`Committed checkpoint ${checkpoint.id} of ${stored.store.location}`);
    const note = unloggedNote(stored, checkpoint);
    if (note) terminal.note(note);
  }
  if (unmatched.size === 0) return;
  const names = [...unmatched].map(describe).join(', ');
  throw new KeyGroupsError(
    'NOT_FOUND',
    `No waiting record matches ${names}; list them with \`keygroups output\``,
  );
}

function lineOf(record: WaitingRecord, from: number | undefined): string {
  const { id, maybeSent, topic, partition, timestamp, key, value, headers = {} } = record;
  const text = (bytes: Buffer | null): unknown => (bytes && isUtf8(bytes) ? bytes.toString() : tagged(bytes));
  const pairs = Object.entries(headers).flatMap(([name, all]) =>
    [all].flat().map((one) => [name, text(one)]),
  );
  const about = { from, id, maybeSent, topic, partition, timestamp };
  return jsonText({ ...about, key: text(key), value: text(value), headers: pairs });
}
