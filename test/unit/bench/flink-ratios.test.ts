import { expect, it } from 'vitest';
import { ratiosOf, type Scenario } from '../../../bench/flink-ratios.js';
import type { PeerReport } from '../../../bench/twin.js';

function report(restoreMs: number, putsPerSecond: number): PeerReport {
  const checkpoint = { syncMs: 1, asyncMs: 1, bytesUploaded: 1, bytesTotal: 1 };
  return {
    fill: { opsPerSecond: putsPerSecond },
    readModifyWrite: { opsPerSecond: 1 },
    checkpoint1: checkpoint,
    checkpoint2: checkpoint,
    checkpointAfterRescale: checkpoint,
    restores: { 1: { maxMs: restoreMs } },
  };
}

function rowOf(measure: string, peers: Scenario['peers']) {
  const ours = {
    ...report(300, 110),
    lazyRestores: { 1: { maxMs: 50 } },
    liveRescales: { 1: { maxMs: 51 } },
  };
  return ratiosOf([{ from: 4, to: [1], prefetch: true, ours, peers }]).find((row) => row.measure === measure);
}

const peers = { default: report(5000, 100), ingest: report(200, 50), forst: report(100, 10) };

it("holds each figure against the better of the RocksDB backend's modes", () => {
  expect(rowOf('Eager restore 4→1, ms', peers)).toMatchObject({
    rocksdb: { ratio: 1.5 },
    forst: { ratio: 3 },
  });
  expect(rowOf('Puts per second', peers)).toMatchObject({ rocksdb: { ratio: 1.1 } });
  expect(rowOf('Puts per second', { ingest: peers.ingest })).toMatchObject({ rocksdb: { ratio: 2.2 } });
});

it("counts only a checkpoint and a restore as Flink's wait, beside our rescale in place", () => {
  expect(rowOf('Wait of a key that moves 4→1, ms', peers)).toMatchObject({
    ours: 51,
    rocksdb: { value: 202 },
    forst: { value: 102, ratio: 0.5 },
  });
});

it('gives no ratio for a peer that did not run', () => {
  expect(rowOf('Lazy restore 4→1, ms', { forst: peers.forst })).toMatchObject({
    rocksdb: undefined,
    forst: { ratio: 0.5 },
  });
});
