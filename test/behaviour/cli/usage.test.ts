import { cpSync } from 'node:fs';
import { join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { describe, expect, it } from 'vitest';
import { createProgram } from '../../../src/cli/program.js';
import { Terminal } from '../../../src/cli/terminal.js';
import { tempDir } from '../../support/temp-dir.js';
import { contentsOf, expectFailure, json, keygroups, threeCheckpoints } from '../../support/cli.js';

describe('locations', () => {
  it('work as people type them', async () => {
    const cwd = tempDir();
    const path = join(cwd, 'mes données');
    cpSync((await threeCheckpoints()).store, path, { recursive: true });
    const spellings = ['mes données/', `file://${path}`, pathToFileURL(path).href];
    const lists = await Promise.all(spellings.map((location) => json(['list', location], { cwd })));
    expect(lists.map((list) => list.length)).toEqual([3, 3, 3]);
  });

  it('that are mistyped get the cause and a guess, and nothing is created', async () => {
    const { store } = await threeCheckpoints();
    const parent = join(store, '..');
    const before = contentsOf(parent);
    const cases: [string[], number, string][] = [
      [['gc', `${store}x`, '--force'], 1, `does not exist; did you mean ${store}?`],
      [['verify', parent], 1, `holds no store; did you mean ${store}?`],
      [['export', join(store, 'checkpoints')], 1, `holds no store; did you mean ${store}?`],
      [['recover', join(parent, 'a/b'), join(parent, 'c')], 1, 'does not exist; check the path'],
      [['copy', store, 'gs://bucket/jobs'], 2, 'unknown scheme "gs"'],
    ];
    await Promise.all(
      cases.map(async ([args, code, message]) =>
        expectFailure(await keygroups(args, { cwd: parent }), code, message),
      ),
    );
    expect(contentsOf(parent)).toEqual(before);
  });
});

describe('usage', () => {
  it('mistakes take one line', async () => {
    expectFailure(await keygroups(['lst', 'x']), 2, 'Did you mean list?');
    expectFailure(await keygroups(['plan', 'x']), 2, /--parallelism.*keygroups help plan/);
    expectFailure(await keygroups(['export', 'x', '--now', '2030-01-01T10:00']), 2, '2030-01-31T12:00:00Z');
    expectFailure(await keygroups(['compact', 'x', '--expire-at', '2030-02-30']), 2, '2030-01-31T12:00:00Z');
  });

  it("has examples in each command's help, and they parse", async () => {
    const { signal } = new AbortController();
    const newProgram = () => createProgram(new Terminal(signal));
    for (const command of newProgram().commands) {
      let help = '';
      command.configureOutput({ writeOut: (text) => (help += text) }).outputHelp();
      const examples = [...help.matchAll(/^ {2}keygroups ([^|>\n]+)/gm)];
      expect(examples.length).toBeGreaterThan(1);
      for (const [, example] of examples) {
        const program = newProgram();
        let ran: string | undefined;
        for (const each of program.commands) each.action(() => void (ran = each.name()));
        await program.parseAsync(example!.trim().split(' '), { from: 'user' });
        expect(ran).toBe(command.name());
      }
    }
  });
});
