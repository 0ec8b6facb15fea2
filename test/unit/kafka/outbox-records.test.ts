import fc from 'fast-check';
import { expect, it } from 'vitest';
import type { KafkaOutput } from '../../../src/kafka/client/types.js';
import { recordsOf, RecordWriter } from '../../../src/kafka/runtime/outbox.js';

it('reads back whatever was emitted', () => {
  const text = fc.oneof(fc.string({ maxLength: 60, size: 'max' }), fc.string({ unit: 'binary' }));
  const field = fc.oneof(text, fc.uint8Array({ maxLength: 60, size: 'max' }));
  const record = fc.record({
    topic: fc.constantFrom('a', 'b'),
    key: fc.option(field),
    value: fc.option(field),
    headers: fc.dictionary(fc.oneof(text, fc.constant('__proto__')), field, { maxKeys: 2 }),
  });
  const bytes = (one: string | Uint8Array | null) => (one === null ? null : Buffer.from(one));
  const plain = ({
    topic,
    key,
    value,
    headers = {},
  }: (typeof record extends fc.Arbitrary<infer T> ? T : never) | KafkaOutput) => [
    topic,
    bytes(key),
    bytes(value),
    Object.entries(headers).map(([name, one]) => [name, bytes(one)]),
  ];
  const writer = new RecordWriter();
  fc.assert(
    fc.property(fc.array(record), (records) => {
      for (const one of records)
        writer.write({ ...one, headers: Object.entries(one.headers), timestamp: 1, partition: undefined });
      const read = recordsOf(writer.take()) as KafkaOutput[];
      expect(read.map(plain)).toEqual(records.map(plain));
    }),
  );
});
