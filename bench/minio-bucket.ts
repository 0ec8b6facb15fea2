import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { fileURLToPath } from 'node:url';
import { CreateBucketCommand, DeleteBucketCommand, S3Client } from '@aws-sdk/client-s3';
import { start } from './measure.js';

export const DELAY_MS = 30;

export interface MinioBucket {
  readonly bucket: string;
  readonly direct: S3Client;
  /** Goes through a proxy that adds `DELAY_MS` to each request. */
  readonly delayed: S3Client;
  readonly delayedEndpoint: string;
}

/** Lends a new bucket on the server of `scripts/with-minio`. Leave it empty. */
export async function withMinio<T>(use: (bucket: MinioBucket) => Promise<T>): Promise<T> {
  const {
    KEYGROUPS_TEST_S3_ENDPOINT: endpoint,
    AWS_ACCESS_KEY_ID = '',
    AWS_SECRET_ACCESS_KEY = '',
  } = process.env;
  if (!endpoint) throw new Error('This needs MinIO; run it as `scripts/with-minio npm run bench -- …`');
  const credentials = { accessKeyId: AWS_ACCESS_KEY_ID, secretAccessKey: AWS_SECRET_ACCESS_KEY };
  const clientOf = (endpoint: string): S3Client =>
    new S3Client({
      endpoint,
      credentials,
      region: 'us-east-1',
      forcePathStyle: true,
      responseChecksumValidation: 'WHEN_REQUIRED',
    });
  const direct = clientOf(endpoint);
  const bucket = `bench-${randomUUID()}`;
  await direct.send(new CreateBucketCommand({ Bucket: bucket }));
  const proxy = start(process.execPath, [
    fileURLToPath(new URL('delay-proxy.js', import.meta.url)),
    endpoint,
    `${DELAY_MS}`,
  ]);
  try {
    const delayedEndpoint = String(await once(proxy.stdout, 'data')).trim();
    return await use({ bucket, direct, delayed: clientOf(delayedEndpoint), delayedEndpoint });
  } finally {
    proxy.kill();
    await direct.send(new DeleteBucketCommand({ Bucket: bucket }));
  }
}
