import { fileURLToPath } from 'node:url';
import { defineConfig } from 'vitest/config';

const source = (path) => fileURLToPath(new URL(`src/${path}`, import.meta.url));
const alias = [
  { find: /^keygroups$/, replacement: source('index.ts') },
  { find: /^keygroups\/kafka$/, replacement: source('kafka/index.ts') },
];
const env = { AWS_EC2_METADATA_DISABLED: 'true', AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: 'true' };
const project = (name, test) => ({
  resolve: { alias },
  test: { name, env, testTimeout: 120_000, hookTimeout: 120_000, ...test },
});

// A test file that needs a Kafka broker ends in `.broker.test.ts`. Its npm script starts the broker.
const BROKER = '**/*.broker.test.ts';
/** These run on Node 24, which @platformatic/kafka needs. */
const CLIENTS = `test/kafka/clients/${BROKER}`;
// These run twice: on the Kafka in memory, and on a broker.
const KAFKA_RUNTIME = 'test/kafka/runtime/*.test.ts';
const PACKAGE = 'test/package/**/*.test.ts';
/** These replace modules. The other files share theirs, since loading the source again takes a second each. */
const MOCKING = [
  'test/changelog/failures.test.ts',
  'test/kafka/lazy.test.ts',
  'test/kafka/runtime/memory.test.ts',
  'test/store/directory-store.test.ts',
];
/** Most of their time goes on child processes. They need no server, but would take `npm test` past 5 minutes. */
const SLOW = [
  'test/{bench,cli,examples,field-faults,simulation,soak}/*.test.ts',
  'test/backend/{exit,limits}.test.ts',
  'test/shard/write-behind.test.ts',
];
const needsMinio = { globalSetup: ['test/support/minio-setup.ts'] };
const onBroker = {
  env: { ...env, KEYGROUPS_TEST_ON_BROKER: 'true' },
  expect: { poll: { timeout: 60_000, interval: 25 } },
};

export default defineConfig({
  test: {
    maxWorkers: 2,
    projects: [
      project('core', {
        include: ['test/**/*.test.ts'],
        exclude: [BROKER, PACKAGE, ...MOCKING, ...SLOW],
        isolate: false,
        ...needsMinio,
      }),
      project('slow', { include: SLOW, exclude: [BROKER], isolate: false, ...needsMinio }),
      project('core-mocking', { include: MOCKING }),
      project('kafka', {
        include: [`test/${BROKER}`, KAFKA_RUNTIME],
        exclude: ['test/changelog/**', CLIENTS],
        ...needsMinio,
        ...onBroker,
      }),
      project('clients', { include: [CLIENTS], ...onBroker }),
      project('changelog', { include: [`test/changelog/${BROKER}`], ...onBroker }),
      project('package', { include: [PACKAGE], testTimeout: 600_000, hookTimeout: 600_000 }),
    ],
  },
});
