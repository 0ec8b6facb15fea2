import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe, expect, it } from 'vitest';
import { inspect } from '../../../examples/word-count/input.js';
import { plainCount } from '../../../examples/word-count/plain-count.js';
import { WordSource } from '../../../examples/word-count/source.js';
import { tempDir } from '../../support/temp-dir.js';

const TEXT = 'Été\r\nété, 日本語。𝒜b 42\r\nend';
const COUNTS = { été: 2, 日本語: 1, '𝒜b': 1, 42: 1, end: 1 };
const utf16 = (): Buffer => Buffer.from(`\ufeff${TEXT}`, 'utf16le');

describe('the words of a file', () => {
  it.each<[string, string | Buffer, Record<string, number>]>([
    ['that is empty', '', {}],
    ['in UTF-8', TEXT, COUNTS],
    ['with a byte order mark', `\ufeff${TEXT}`, COUNTS],
    ['in UTF-16LE', utf16(), COUNTS],
    ['in UTF-16BE', utf16().swap16(), COUNTS],
    ['that is one huge line', '日本。'.repeat(100_000), { 日本: 100_000 }],
    ['with a huge word', `a ${'é'.repeat(12_000_000)} a`, { a: 2, ['é'.repeat(100)]: 1 }],
  ])('%s are the same from whichever offsets it is resumed', async (_, contents, expected) => {
    const path = join(tempDir(), 'text');
    writeFileSync(path, contents);
    const files = [await inspect(path)];
    const counts: Record<string, number> = {};
    for (
      let source = new WordSource(files);
      source.bytesRead < files[0]!.bytes;
      source = new WordSource(files, source.offsets)
    ) {
      for await (const words of source.readTo(source.bytesRead + 1)) {
        for (const word of words) counts[word] = (counts[word] ?? 0) + 1;
      }
    }
    expect(counts).toEqual(expected);
    expect(Object.fromEntries(await plainCount(files, new AbortController().signal))).toEqual(expected);
  });
});
