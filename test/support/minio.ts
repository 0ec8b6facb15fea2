import { randomUUID } from 'node:crypto';
import { CreateBucketCommand, S3Client, type S3ClientConfig } from '@aws-sdk/client-s3';
import { onTestFinished } from 'vitest';

/** Set by `scripts/with-minio`. */
export const minioEndpoint: string = process.env.KEYGROUPS_TEST_S3_ENDPOINT ?? '';

/** For `describe.skipIf(!hasMinio)`. The global setup announces the skip, and refuses it in CI. */
export const hasMinio: boolean = minioEndpoint !== '';

/** Set by `scripts/with-seaweedfs`, whose server then stands in for MinIO. */
export const isSeaweedFs: boolean = process.env.KEYGROUPS_TEST_S3_SERVER === 'seaweedfs';

const region = process.env.AWS_REGION ?? 'us-east-1';
const credentials = {
  accessKeyId: process.env.AWS_ACCESS_KEY_ID ?? 'keygroups',
  secretAccessKey: process.env.AWS_SECRET_ACCESS_KEY ?? 'keygroups-secret',
};

/** A client for the test server, or for a proxy in front of it, destroyed when the running test ends. */
export function minioClient(config: S3ClientConfig = {}): S3Client {
  if (!hasMinio) throw new Error('There is no MinIO; guard the test with hasMinio');
  const client = new S3Client({
    endpoint: minioEndpoint,
    region,
    credentials,
    forcePathStyle: true,
    ...config,
  });
  onTestFinished(() => client.destroy());
  return client;
}

export interface TestBucket {
  bucket: string;
  prefix: string;
  client: S3Client;
  /** The same place as an `s3://` location, which needs `minioEnv`. */
  url: string;
}

/** A new empty bucket, in the shape that `s3Store` takes. It lasts as long as the server. */
export async function freshBucket(prefix = 'jobs/test'): Promise<TestBucket> {
  const bucket = `keygroups-${randomUUID()}`;
  const client = minioClient();
  await client.send(new CreateBucketCommand({ Bucket: bucket }));
  // `url` is not enumerable, because `s3Store` refuses a field that it does not know.
  const place = Object.defineProperty({ bucket, prefix, client }, 'url', {
    value: `s3://${bucket}/${prefix}`,
  });
  return place as TestBucket;
}

/** The variables that point `s3://` locations at the test server: spread them over `process.env`. */
export function minioEnv(endpoint: string = minioEndpoint): Record<string, string> {
  if (!hasMinio) throw new Error('There is no MinIO; guard the test with hasMinio');
  return {
    AWS_ENDPOINT_URL: endpoint,
    AWS_REGION: region,
    AWS_ACCESS_KEY_ID: credentials.accessKeyId,
    AWS_SECRET_ACCESS_KEY: credentials.secretAccessKey,
    AWS_EC2_METADATA_DISABLED: 'true',
  };
}
