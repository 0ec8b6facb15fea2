// Restores what rescale.mjs stored, lazily, from a server whose certificate only this thread was told to trust.
import { readFileSync } from 'node:fs';
import { setDefaultCACertificates } from 'node:tls';
import { openBackend, s3Store } from 'keygroups';

setDefaultCACertificates([readFileSync('cert.pem', 'utf8')]);
const credentials = { accessKeyId: 'test', secretAccessKey: 'test' };
const store = s3Store({ bucket: 'store', endpoint: process.argv[2], region: 'us-east-1', credentials });
const backend = await openBackend({ store, dir: './lazy', lazy: true });
console.log(backend.value('names').get('key 7'));
await backend.ready();
await backend.close();
