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
  let pieces: Buffer[] = [];
  let length = 0;
  const add = (piece: Buffer): void => {
    pieces.push(piece);
    if ((length += piece.length) > MAX_LINE_BYTES)
      throw invalid(`It is over ${formatBytes(MAX_LINE_BYTES)}; spread a map or list over several lines`);
  };
  const finish = (): void => {
    const bytes = pieces.length === 1 ? pieces[0]! : Buffer.concat(pieces);
    [pieces, length] = [[], 0];
    if (!isUtf8(bytes) || bytes.includes(0))
      throw invalid('It is not UTF-8 text; unpack the file if it is compressed, or save it as UTF-8');
    const text = bytes.toString().trim();
    if (/\}\s*\r\s*\{/.test(text)) throw invalid('Lines end in CR alone; save the file with LF or CRLF');
    if (text === '{' || text.startsWith('['))
      throw invalid(
        "It starts a JSON document; give JSON Lines, which `jq -c .` makes, or `jq -c '.[]'` of an array",
      );
    if (text) onLine(text);
    number++;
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
  for await (const chunk of chunks) {
    naming(() => {
      let start = 0;
      for (let end; (end = chunk.indexOf(LF, start)) >= 0; start = end + 1) {
        add(chunk.subarray(start, end));
        finish();
      }
      if (start < chunk.length) add(chunk.subarray(start));
    });
  }
  naming(finish);
}
