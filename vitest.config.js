// The tests are laid out by what they need. A file's folder alone decides how it runs.
//
//   test/unit/<area>       reach into the modules of src/                    npm test
//   test/behaviour/<area>  use only the public API and the command           npm test
//   test/model             property test, simulation, kill loops and soak    npm run test:model
//   test/broker/<area>     need a Kafka broker                               npm run test:broker
//   test/broker/clients    need a broker, and Node 24 for one of the clients npm run test:clients
//   test/package           the packed and installed package, and the README  npm run test:package
//
// test/behaviour/kafka-runtime runs twice: on the Kafka in memory, and with test/broker on a broker.
// test/support holds what tests share, and test/fixtures what earlier releases stored.
// One file: `npx tsc && npx vitest run --project behaviour test/behaviour/job/commit.test.ts`.
import { fileURLToPath } from 'node:url';
import { defineConfig } from 'vitest/config';
import { BaseSequencer } from 'vitest/node';

const source = (path) => fileURLToPath(new URL(`src/${path}`, import.meta.url));
const alias = [
  { find: /^keygroups$/, replacement: source('index.ts') },
  { find: /^keygroups\/kafka$/, replacement: source('kafka/index.ts') },
];
const env = { AWS_EC2_METADATA_DISABLED: 'true', AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED: 'true' };
/** Files share their modules, since loading the source again takes a second each. So no test may mock one. */
const shared = { isolate: false, unstubEnvs: true, env, testTimeout: 120_000, hookTimeout: 120_000 };
const project = (name, test) => ({ resolve: { alias }, test: { name, ...shared, ...test } });

/** Vitest starts with the largest files. These are small but slow, and one that began last would run on alone. */
const SLOW = /(orders|chaos|kill|kill-loop|simulation|sessions|word-count)\.test\.ts$/;
class SlowFirst extends BaseSequencer {
  async sort(files) {
    const isSlow = (file) => SLOW.test(file.moduleId);
    return (await super.sort(files)).sort((a, b) => isSlow(b) - isSlow(a));
  }
}

const testsIn = (...folders) => folders.map((folder) => `test/${folder}/**/*.test.ts`);
const needsMinio = { globalSetup: ['test/support/minio-setup.ts'] };
const onBroker = {
  env: { ...env, KEYGROUPS_TEST_ON_BROKER: 'true' },
  expect: { poll: { timeout: 60_000, interval: 25 } },
};

export default defineConfig({
  test: {
    maxWorkers: 2,
    sequence: { sequencer: SlowFirst },
    projects: [
      project('unit', { include: testsIn('unit'), ...needsMinio }),
      project('behaviour', { include: testsIn('behaviour'), ...needsMinio }),
      project('model', { include: testsIn('model'), ...needsMinio }),
      project('broker', {
        include: testsIn('broker', 'behaviour/kafka-runtime'),
        exclude: testsIn('broker/clients'),
        ...needsMinio,
        ...onBroker,
      }),
      project('clients', { include: testsIn('broker/clients'), ...onBroker }),
      project('package', { include: testsIn('package'), testTimeout: 600_000, hookTimeout: 600_000 }),
    ],
  },
});
