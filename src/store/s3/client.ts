import { createRequire } from 'node:module';
import type * as S3 from '@aws-sdk/client-s3';
import { describe, invalid } from '../../base/errors.js';
import { isEndpoint, type S3ClientSettings } from './options.js';

export type Sdk = typeof S3;

const DEFAULT_REGION = 'us-east-1';
const VERSION_WARNING_SWITCH = 'AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED';
/** A process that rotates credentials in its environment must not collect a client for each. */
const MAX_CLIENTS = 16;

let loaded: Sdk | undefined;
const clients = new Map<string, Promise<S3.S3Client>>();

/** Loading takes 100 to 250 ms, so it waits for the first request. `import` would take half as long again. */
export async function loadSdk(): Promise<Sdk> {
  return (loaded ??= createRequire(import.meta.url)('@aws-sdk/client-s3') as Sdk);
}

/** The environment variables that decide how a client is configured, in order of name. */
export function awsEnvironment(): Record<string, string> {
  const names = Object.keys(process.env).filter((name) => name.startsWith('AWS_') || name === 'HOME');
  return Object.fromEntries(names.sort().map((name) => [name, process.env[name]!]));
}

/** The client for these settings in the present environment. Stores share it, and with it their connections. */
export function environmentClient(sdk: Sdk, settings: S3ClientSettings = {}): Promise<S3.S3Client> {
  const key = JSON.stringify([awsEnvironment(), settings]);
  let client = clients.get(key);
  if (!client) {
    client = configure(sdk, settings);
    client.catch(() => clients.delete(key));
    clients.set(key, client);
    if (clients.size > MAX_CLIENTS) clients.delete(clients.keys().next().value!);
  }
  return client;
}

async function configure(sdk: Sdk, settings: S3ClientSettings): Promise<S3.S3Client> {
  // Only a client can say what the SDK makes of the environment and the shared configuration files.
  const { config } = quietClient(sdk, {});
  const [region, endpoint] = await Promise.all([
    settings.region ?? config.region().catch(() => DEFAULT_REGION),
    settings.endpoint ?? config.serviceConfiguredEndpoint?.(),
  ]);
  if (endpoint && !isEndpoint(endpoint)) {
    throw invalid(
      `The S3 endpoint ${describe(endpoint)} is not a URL; set AWS_ENDPOINT_URL to one like http://127.0.0.1:9000`,
    );
  }
  // No limit on sockets: callers limit their transfers, and waiting for a socket would count as a stall.
  const agent = { maxSockets: Infinity };
  return quietClient(sdk, {
    region,
    // The SDK adds to the object that it is given.
    ...(settings.credentials && { credentials: { ...settings.credentials } }),
    ...(endpoint ? { endpoint, forcePathStyle: true } : { followRegionRedirects: true }),
    requestHandler: { httpAgent: agent, httpsAgent: agent },
  });
}

/** A client that prints nothing. The SDK reads the variable that silences it only in this constructor. */
function quietClient(sdk: Sdk, config: S3.S3ClientConfig): S3.S3Client {
  const ignore = (): void => {};
  const isSwitchSet = VERSION_WARNING_SWITCH in process.env;
  if (!isSwitchSet) process.env[VERSION_WARNING_SWITCH] = 'true';
  try {
    return new sdk.S3Client({
      ...config,
      logger: { debug: ignore, info: ignore, warn: ignore, error: ignore },
    });
  } finally {
    if (!isSwitchSet) delete process.env[VERSION_WARNING_SWITCH];
  }
}
