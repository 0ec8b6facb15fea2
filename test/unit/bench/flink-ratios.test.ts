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
  const ours = { ...report(300, 110), lazyRestores: { 1: { maxMs: 50 } } };
  return ratiosOf([{ from: 4, to: [1], prefetch: true, ours, peers }]).find((row) => row.measure === measure);
}

const peers = { default: report(5000, 100), ingest: report(200, 50), forst: report(100, 10) };

it("holds each figure against the better of the RocksDB backend's modes", () => {
  expect(rowOf('Eager restore 4→1, ms', peers)).toMatchObject({
    rocksdb: { ratio: 1.5 },
    forst: { ratio: 3 },
    met: false,
  });
  expect(rowOf('Puts per second', peers)).toMatchObject({ rocksdb: { ratio: 1.1 }, met: false });
  expect(rowOf('Puts per second', { ingest: peers.ingest })).toMatchObject({ met: true });
});

it('holds a lazy restore against ForSt', () => {
  expect(rowOf('Lazy restore 4→1, ms', peers)).toMatchObject({ ours: 50, forst: { ratio: 0.5 }, met: true });
});

it('gives no verdict without the peer that the target names', () => {
  expect(rowOf('Puts per second', { forst: peers.forst })).toMatchObject({
    forst: { ratio: 11 },
    met: undefined,
  });
});
