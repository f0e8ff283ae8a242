// KV, watch and lease work with npm's etcd3, over gRPC.
// Arguments: the package's directory, host, port.
'use strict';

const assert = require('node:assert/strict');
const { on } = require('node:events');

const [packageDir, host, port] = process.argv.slice(2);
const { Etcd3 } = require(packageDir);

// watch returns a function that checks the next event.
async function watch(builder) {
  const watcher = builder.prefix('/app/').withPreviousKV().watcher();
  // The client would reconnect in silence.
  watcher.on('disconnected', assert.ifError);
  const responses = on(watcher, 'data');
  await new Promise((resolve) => watcher.once('connected', resolve));
  const events = [];
  const expect = async (...want) => {
    while (events.length === 0) {
      const [response] = (await responses.next()).value;
      events.push(...response.events);
    }
    const { type, kv, prev_kv: previous } = events.shift();
    assert.deepEqual([type, String(kv.key), String(kv.value), previous && String(previous.value)], want);
  };
  return { expect, cancel: () => watcher.cancel() };
}

async function main() {
  const client = new Etcd3({ hosts: `http://${host}:${port}` });
  const { members } = await client.cluster.memberList({});
  assert.deepEqual(members.flatMap((member) => member.clientURLs), [`http://${host}:${port}`]);

  const live = await watch(client.watch());
  const first = (await client.put('/app/a').value('1')).header.revision;
  await client.put('/other').value('unwatched');
  const swap = (value) => client.if('/app/a', 'Value', '==', '1').then(client.put('/app/a').value(value)).commit();
  assert.equal((await swap('2')).succeeded, true);
  assert.equal((await swap('3')).succeeded, false);
  assert.deepEqual(await client.getAll().prefix('/app/').strings(), { '/app/a': '2' });
  assert.equal(await client.get('/app/a').revision(first).string(), '1');
  assert.equal((await client.delete().key('/app/a')).deleted, '1');
  assert.equal(await client.get('/app/a').string(), null);

  const replay = await watch(client.watch().startRevision(first));
  for (const { expect } of [live, replay]) {
    await expect('Put', '/app/a', '1', null);
    await expect('Put', '/app/a', '2', '1');
    await expect('Delete', '/app/a', '', '2');
  }
  await replay.cancel();

  const lease = client.lease(300);
  await lease.put('/app/leased').value('x');
  await live.expect('Put', '/app/leased', 'x', null);
  const renewed = await lease.keepaliveOnce();
  assert.deepEqual([renewed.ID, renewed.TTL], [await lease.grant(), '300']);
  await lease.revoke();
  await live.expect('Delete', '/app/leased', '', 'x');
  await live.cancel();

  await client.lock('job').do(() => assert.rejects(client.lock('job').acquire(), /Failed to acquire/));

  client.close();
  // A keep-alive reply that crosses a revoke leaves a timer of one TTL running in the client.
  process.stdout.write('ok\n', () => process.exit());
}

main();
