import { readFileSync } from 'node:fs';
import { expect, it } from 'vitest';

const built = (path: string) => new URL(`../../../dist/${path}`, import.meta.url);

/** The packages that a built module or declaration file imports, directly or not. */
function packagesOf(file: URL, seen = new Set<string>()): string[] {
  if (seen.has(file.href)) return [];
  seen.add(file.href);
  const imports = readFileSync(file, 'utf8').matchAll(/(?:\bfrom |\bimport\(|^import )['"]([^'"]+)['"]/gm);
  return [...imports].flatMap(([, name]) => {
    if (!name!.startsWith('.')) return [name!];
    return packagesOf(
      new URL(file.href.endsWith('.d.ts') ? name!.replace(/js$/, 'd.ts') : name!, file),
      seen,
    );
  });
}

it.each(['kafkajs', '@platformatic/kafka'])(
  'keeps %s out of the core and out of the public types',
  (name) => {
    expect(packagesOf(built('src/kafka/index.js'))).toContain(name);
    expect(packagesOf(built('src/index.js'))).not.toContain(name);
    expect(packagesOf(built('src/kafka/index.d.ts'))).not.toContain(name);
  },
);

it('exports these functions', async () => {
  expect(Object.keys(await import('keygroups/kafka')).sort()).toEqual([
    'kafkaChangelog',
    'kafkajsClient',
    'platformaticClient',
    'repartition',
    'runConsumer',
    'startConsumer',
    'testConsumer',
  ]);
});
