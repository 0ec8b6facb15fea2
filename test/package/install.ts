import { execFile, type PromiseWithChild } from 'node:child_process';
import { cpSync, mkdirSync, writeFileSync } from 'node:fs';
import { basename, delimiter, dirname, join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';

export const ROOT: string = fileURLToPath(new URL('../..', import.meta.url));

export interface RunOptions {
  /** The Node that `node`, `npx` and the command run on. */
  node?: string;
  env?: Record<string, string>;
}

type Output = { stdout: string; stderr: string };

/** Starts a program as a user would, without the checkout's tools on PATH. It rejects on a non-zero exit. */
export function start(
  cwd: string,
  [command, ...args]: readonly string[],
  { node = process.execPath, env }: RunOptions = {},
): PromiseWithChild<Output> {
  const inherited = Object.entries(process.env).filter(
    ([name]) => !/^(npm_(package|lifecycle|config_local_prefix)|AWS_|GIT_|NODE_(ENV|PATH)$)/.test(name),
  );
  const path = process.env.PATH!.split(delimiter).filter((folder) => !folder.includes('node_modules'));
  const PATH = [dirname(node), ...path].join(delimiter);
  return promisify(execFile)(command!, args, {
    cwd,
    env: {
      ...Object.fromEntries(inherited),
      PATH,
      AWS_EC2_METADATA_DISABLED: 'true',
      npm_config_prefer_offline: 'true',
      npm_config_audit: 'false',
      ...env,
    },
  });
}

export function run(cwd: string, command: readonly string[], options?: RunOptions): Promise<Output> {
  return start(cwd, command, options).catch((error: Error & { stdout: string }) => {
    error.message += error.stdout; // The compiler reports there.
    throw error;
  });
}

/** A repository that holds the working tree as it is, with nothing built or installed. */
export async function freshClone(folder: string): Promise<string> {
  const filter = (path: string): boolean => !['.git', 'node_modules', 'dist'].includes(basename(path));
  cpSync(ROOT, folder, { recursive: true, filter });
  const identity = [
    '-c',
    'user.name=test',
    '-c',
    'user.email=test@example.com',
    '-c',
    'commit.gpgsign=false',
  ];
  await run(folder, ['git', 'init', '--quiet']);
  await run(folder, ['git', 'add', '--all']);
  await run(folder, [
    'git',
    ...identity,
    'commit',
    '--quiet',
    '--no-verify',
    '--message',
    'The working tree',
  ]);
  return folder;
}

/** A new project that has installed these packages. */
export async function project(folder: string, specs: string[], options?: RunOptions): Promise<string> {
  mkdirSync(folder);
  writeFileSync(join(folder, 'package.json'), '{ "private": true, "type": "module" }');
  await run(folder, ['npm', 'install', ...specs], options);
  return folder;
}
