import { cpSync, mkdtempSync, realpathSync, writeFileSync } from 'node:fs';
import { rm } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { dirname, join } from 'node:path';
import { pathToFileURL } from 'node:url';
import { afterAll, beforeAll, describe, expect, it } from 'vitest';
import manifest from '../../package.json' with { type: 'json' };
import { httpsS3 } from './https-s3.js';
import { freshClone, project, ROOT, run } from './install.js';
import { brokenLinks } from './links.js';
import { checkExample, readmeExamples } from './readme.js';

const node24 = process.env.KEYGROUPS_TEST_NODE_24;
if (!node24) throw new Error('There is no Node 24; run `npm run test:package`');

/** `npx` must run what is installed, and never look for a package of that name. Its warnings are not ours. */
const OFFLINE = { npm_config_offline: 'true', npm_config_yes: 'false', npm_config_loglevel: 'error' };

/** Only the project that installs from git has them, so the other shows that they are optional. */
const KAFKA_CLIENTS = Object.entries(manifest.peerDependencies).map(([name, range]) => `${name}@${range}`);

let scratch: string;
let tarball: { path: string; files: string[] };
const projects = { tarball: '', git: '' };

beforeAll(async () => {
  scratch = realpathSync(mkdtempSync(join(tmpdir(), 'keygroups package é ')));
  const clone = await freshClone(mkdtempSync(join(tmpdir(), 'keygroups-clone-')));
  const fromTarball = async (): Promise<string> => {
    const [packed] = JSON.parse(
      (await run(clone, ['npm', 'pack', '--json', '--pack-destination', scratch])).stdout,
    );
    tarball = {
      path: join(scratch, packed.filename),
      files: packed.files.map(({ path }: { path: string }) => path),
    };
    return project(join(scratch, 'tarball'), [
      tarball.path,
      `@types/node@${manifest.devDependencies['@types/node']}`,
      'esbuild@^0.25.0',
    ]);
  };
  const installs = [
    fromTarball(),
    project(join(scratch, 'git'), [`git+${pathToFileURL(clone).href}`, ...KAFKA_CLIENTS]),
  ] as const;
  await Promise.allSettled(installs);
  await rm(clone, { recursive: true }); // Nothing may lean on it.
  [projects.tarball, projects.git] = await Promise.all(installs);
});

afterAll(() => rm(scratch, { recursive: true, force: true }));

/** A new folder inside a project, with the consumer's programs. */
function folderIn(project: string): string {
  const folder = mkdtempSync(join(project, 'run-'));
  cpSync(join(ROOT, 'test/package/consumer'), folder, { recursive: true });
  return folder;
}

it('packs the library, its workers and its manual, and nothing else', () => {
  const allowed =
    /^(package\.json|README\.md|CHANGELOG\.md|LICENSE|docs\/[\w-]+\.(md|svg)|dist\/(src|workers)\/[\w/-]+\.(js|d\.ts))$/;
  expect(tarball.files.filter((path) => !allowed.test(path))).toEqual([]);
  expect(tarball.files).toEqual(expect.arrayContaining(['LICENSE', 'README.md', 'docs/cli.md']));
});

it('has a manual whose links all lead somewhere once it is installed', () => {
  const root = join(projects.tarball, 'node_modules/keygroups');
  const pages = tarball.files.filter((path) => path.endsWith('.md'));
  expect(pages.flatMap((page) => brokenLinks(join(root, page)))).toEqual([]);
});

describe.each([
  { name: process.version, node: process.execPath, major: process.version.split('.')[0] },
  { name: 'v24', node: node24, major: 'v24' },
])('on Node $name', ({ node, major }) => {
  const options = { node, env: OFFLINE };

  it.each(['tarball', 'git'] as const)(
    'installed from %s, it rescales, loads by require and runs its command',
    async (source) => {
      const cwd = folderIn(projects[source]);
      expect((await run(cwd, ['node', '--version'], options)).stdout).toContain(`${major}.`);

      const rescaled = await run(cwd, ['node', 'rescale.mjs'], options);
      expect(rescaled.stderr).toBe('');
      const { right, merged, clipped } = JSON.parse(rescaled.stdout);
      expect(right).toBe(1000);
      expect(Math.min(merged, clipped)).toBeGreaterThan(0);

      const required = await run(cwd, ['node', 'require.cjs'], options);
      expect(JSON.parse(required.stdout)).toEqual({ value: 'KEY 7', sameAsImport: true });

      const bin = join(projects[source], 'node_modules/.bin/keygroups');
      expect(await run(cwd, [bin, 'get', 'store', 'names', 'key 7'], options)).toEqual({
        stdout: '"KEY 7"\n',
        stderr: '',
      });
      expect((await run(cwd, [bin, '--version'], options)).stdout).toBe(`${manifest.version}\n`);
    },
  );

  it("runs the README's examples, which print what it says", async () => {
    const cwd = mkdtempSync(join(projects.git, 'readme-'));
    const examples = readmeExamples();
    expect(new Set(examples.map(({ kind }) => kind))).toEqual(new Set(['js', 'sh']));
    expect(examples.some(({ topics }) => topics)).toBe(true);
    for (const example of examples) {
      const needsNode24 = example.code.includes('platformaticClient');
      await checkExample(example, cwd, needsNode24 ? { ...options, node: node24 } : options);
    }
  });
});

it.each([
  ['nodenext', 'nodenext'],
  ['bundler', 'preserve'],
])('has types that a strict consumer accepts under %s', async (moduleResolution, module) => {
  const cwd = folderIn(projects.tarball);
  const compilerOptions = {
    module,
    moduleResolution,
    target: 'es2022',
    lib: ['es2022'],
    types: ['node'],
    strict: true,
    exactOptionalPropertyTypes: true,
    noUncheckedIndexedAccess: true,
    verbatimModuleSyntax: true,
    skipLibCheck: false,
    noEmit: true,
  };
  writeFileSync(join(cwd, 'tsconfig.json'), JSON.stringify({ compilerOptions, files: ['types.mts'] }));
  expect((await run(cwd, [join(ROOT, 'node_modules/.bin/tsc')])).stdout).toBe('');
});

it.each([
  ['esm', 'bundle.mjs'],
  ['cjs', 'bundle.cjs'],
])(
  'in an esbuild bundle in %s, it fails at the first open with a remedy that works',
  async (format, file) => {
    const cwd = folderIn(projects.tarball);
    const openIn = async (external: string[]): Promise<string> => {
      await run(cwd, [
        join(projects.tarball, 'node_modules/.bin/esbuild'),
        ...`first-open.mjs --bundle --platform=node --format=${format} --outfile=${file}`.split(' '),
        ...external.map((name) => `--external:${name}`),
      ]);
      return (await run(cwd, ['node', file])).stdout;
    };
    const native = ['@nxtedition/rocksdb', '@node-rs/*', 'snappy', 'lz4-napi', 'msgpackr-extract'];
    expect(await openIn(native)).toMatch(/^UNSUPPORTED: .*leave `keygroups` external/);
    expect(await openIn(['keygroups'])).toBe('opened\n');
  },
);

it('on Node 24, restores lazily over HTTPS with a CA that the program has set', async () => {
  const cwd = folderIn(projects.tarball);
  await run(cwd, ['node', 'rescale.mjs']);
  const { stdout } = await run(cwd, ['node', 'own-ca.mjs', await httpsS3(cwd)], { node: node24 });
  expect(stdout).toBe('KEY 7\n');
});

it('installs where RocksDB has no build, and then says which platforms work', async () => {
  // The binding's loader takes the platform from here. Its build from source has local headers and no compiler.
  const env = {
    npm_config_platform: 'freebsd',
    npm_config_nodedir: dirname(dirname(process.execPath)),
    CC: 'false',
    CXX: 'false',
  };
  const elsewhere = await project(join(scratch, 'unsupported'), [tarball.path], { env });
  const cwd = folderIn(projects.tarball);
  await run(cwd, ['node', 'rescale.mjs']);

  const bin = join(elsewhere, 'node_modules/.bin/keygroups');
  expect((await run(cwd, [bin, 'verify', 'store'], { env })).stdout).toContain('all is well');
  await expect(run(cwd, [bin, 'get', 'store', 'names', 'key 7'], { env })).rejects.toMatchObject({
    code: 1,
    stderr: expect.stringMatching(
      /^keygroups: RocksDB does not load on .*; it needs linux-x64 with glibc 2\.34 .* macOS 13\.4 on arm64.*\n$/,
    ),
  });
});
