// Runs the `keygroups` command, and writes what its process used to the file that is named first.
import { writeFileSync } from 'node:fs';

const [report] = process.argv.splice(2, 1);
process.once('exit', () => writeFileSync(report!, JSON.stringify(process.resourceUsage())));
await import('../src/cli/main.js');
