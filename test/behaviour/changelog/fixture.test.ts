import { cpSync } from 'node:fs';
import { join } from 'node:path';
import { fileChangelog, openBackend } from 'keygroups';
import { expect, it, onTestFinished } from 'vitest';
import { tempDir } from '../../support/temp-dir.js';
import { contentsOf } from '../../support/changelog/behaviour.js';

it.each([
  { cleanStart: false, snapshotId: 1_000_000_002 },
  { cleanStart: true, snapshotId: undefined },
])('restores a format 1 changelog, with cleanStart $cleanStart', async ({ cleanStart, snapshotId }) => {
  const root = tempDir();
  cpSync(new URL('../../fixtures/changelog-1', import.meta.url), root, { recursive: true });
  const changelog = fileChangelog(join(root, 'log'));
  const backend = await openBackend({
    store: join(root, 'store'),
    dir: join(root, 'state'),
    changelog,
    cleanStart,
  });
  onTestFinished(() => backend.close());
  expect(backend.restored).toMatchObject({
    checkpoint: { offsets: { source: '3' } },
    changelog: { snapshotId, exact: true },
  });
  expect(backend.restored.changelog!.recordsTrimmed).toBeGreaterThan(1);
  expect(contentsOf([backend])).toEqual([
    '["list","a",[2]]',
    '["map","a",[["field",2]]]',
    '["timer",{"key":"a","time":2}]',
    '["v",["b",2]]',
    '["v",["c",1]]',
    '["v",["d",3]]',
  ]);
});
