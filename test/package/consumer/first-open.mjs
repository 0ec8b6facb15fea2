// Says how the first openBackend ends. It has no top-level await, so that it can be bundled as CommonJS too.
import { openBackend } from 'keygroups';

openBackend({ store: './store', dir: './state' })
  .then((backend) => backend.close())
  .then(
    () => console.log('opened'),
    ({ code, message }) => console.log(`${code}: ${message}`),
  );
