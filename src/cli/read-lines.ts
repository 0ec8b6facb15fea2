import { isUtf8 } from 'node:buffer';
import { hasCode, invalid, KeyGroupsError, messageOf } from '../base/errors.js';
import { formatBytes } from './format.js';

/** Just under the longest string that Node.js can hold. */
const MAX_LINE_BYTES = 500 * 2 ** 20;
const LF = 0x0a;

/**
 * Calls `onLine` with each line that is not blank, trimmed, which also removes a byte-order mark and a CR.
 * A line that is refused is named by its number.
 */
export async function readLines(
  chunks: AsyncIterable<Buffer>,
  source: string,
  onLine: (text: string) => void,
): Promise<void> {
  let number = 1;
  const take = (line: string): void => {
    const text = line.trim();
    if (text.includes('\r') && /\}[ \t]*\r\s*\{/.test(text))
      throw invalid('Lines end in CR alone; save the file with LF or CRLF');
    if (text === '{' || text.startsWith('['))
      throw invalid(
        "It starts a JSON document; give JSON Lines, which `jq -c .` makes, or `jq -c '.[]'` of an array",
      );
    if (text) onLine(text);
    number++;
  };
  /** Takes the lines of `bytes`, which lack the last one's LF. Checking them together is much quicker. */
  const takeAll = (bytes: Buffer): void => {
    const areText = isText(bytes);
    for (let start = 0, end = 0; start <= bytes.length; start = end + 1) {
      end = bytes.indexOf(LF, start);
      if (end < 0) end = bytes.length;
      if (!areText && !isText(bytes.subarray(start, end)))
        throw invalid('It is not UTF-8 text; unpack the file if it is compressed, or save it as UTF-8');
      take(bytes.toString('utf8', start, end));
    }
  };
  const naming = (work: () => void): void => {
    try {
      work();
    } catch (cause) {
      if (!hasCode(cause, 'INVALID', 'CODEC')) throw cause;
      const message = `Nothing was imported, because of line ${number} of ${source}: ${messageOf(cause)}`;
      throw new KeyGroupsError('INVALID', message, { cause });
    }
  };

  // The start of a line whose end has yet to come.
  let pieces: Buffer[] = [];
  let length = 0;
  for await (const chunk of chunks) {
    naming(() => {
      const first = chunk.indexOf(LF);
      if ((length += first < 0 ? chunk.length : first) > MAX_LINE_BYTES)
        throw invalid(`It is over ${formatBytes(MAX_LINE_BYTES)}; spread a map or list over several lines`);
      if (first < 0) return void pieces.push(chunk);
      const last = chunk.lastIndexOf(LF);
      const lines = Buffer.concat([...pieces, chunk.subarray(0, last)]);
      [pieces, length] = [[chunk.subarray(last + 1)], chunk.length - last - 1];
      takeAll(lines);
    });
  }
  naming(() => takeAll(Buffer.concat(pieces)));
}

/** UTF-16 text of plain letters is valid UTF-8 too, but is full of zeros. */
function isText(bytes: Buffer): boolean {
  return isUtf8(bytes) && !bytes.includes(0);
}
