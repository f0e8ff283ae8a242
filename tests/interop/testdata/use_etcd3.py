"""KV, watch and lease work with python-etcd3, over gRPC. Arguments: host, port."""

import faulthandler
import sys

import etcd3
from etcd3.events import DeleteEvent, PutEvent

faulthandler.dump_traceback_later(30, exit=True)
host, port = sys.argv[1:]
client = etcd3.client(host, int(port))


def expect(events, kind, key, value):
    event = next(events)
    assert (type(event), event.key, event.value) == (kind, key, value), event
    return event


assert {url for member in client.members for url in member.client_urls} == {f"http://{host}:{port}"}

live, cancel_live = client.watch_prefix("/app/", prev_kv=True)
first = client.put("/app/a", "1").header.revision
client.put("/other", "unwatched")
assert client.replace("/app/a", "1", "2")
assert not client.replace("/app/a", "1", "3")
value, meta = client.get("/app/a")
assert (value, meta.version, meta.create_revision) == (b"2", 2, first)
assert [value for value, _ in client.get_prefix("/app/")] == [b"2"]
assert client.delete("/app/a")
assert client.get("/app/a") == (None, None)

replay, cancel_replay = client.watch_prefix("/app/", prev_kv=True, start_revision=first)
for events in live, replay:
    assert expect(events, PutEvent, b"/app/a", b"1").mod_revision == first
    assert expect(events, PutEvent, b"/app/a", b"2").prev_value == b"1"
    assert expect(events, DeleteEvent, b"/app/a", b"").prev_value == b"2"
cancel_replay()

lease = client.lease(300)
client.put("/app/leased", "x", lease)
assert expect(live, PutEvent, b"/app/leased", b"x").lease == lease.id
# refresh sends one keep-alive and half-closes the stream.
assert [(reply.ID, reply.TTL) for reply in lease.refresh()] == [(lease.id, 300)]
assert 0 < lease.remaining_ttl <= 300
assert list(lease.keys) == [b"/app/leased"]
lease.revoke()
expect(live, DeleteEvent, b"/app/leased", b"")
assert [reply.TTL for reply in lease.refresh()] == [0]
cancel_live()

print("ok")
