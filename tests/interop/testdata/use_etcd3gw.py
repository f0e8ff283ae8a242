"""KV, watch and lease work with etcd3gw, over the JSON gateway. Arguments: host, port."""

import faulthandler
import sys

from etcd3gw.client import Etcd3Client

faulthandler.dump_traceback_later(30, exit=True)
host, port = sys.argv[1:]


def expect(events, kind, key, value):
    event = next(events)
    assert (event.get("type", "PUT"), event["kv"]["key"], event["kv"].get("value")) == (kind, key, value), event
    return event["kv"]


def work(client):
    assert {url for member in client.members() for url in member["clientURLs"]} == {f"http://{host}:{port}"}

    live, cancel_live = client.watch_prefix("/app/")
    assert client.create("/app/a", "1")
    assert not client.create("/app/a", "again")
    client.put("/other", "unwatched")
    # The client parses each HTTP chunk as one message. etcd splits one above 2 KB, so values stay small.
    assert client.replace("/app/a", "1", "2")
    [(value, meta)] = client.get_prefix("/app/")
    assert (value, meta["key"], meta["version"]) == (b"2", b"/app/a", "2")
    assert client.delete("/app/a")
    assert client.get("/app/a") == []

    replay, cancel_replay = client.watch_prefix("/app/", start_revision=meta["create_revision"])
    for events in live, replay:
        expect(events, "PUT", b"/app/a", b"1")
        expect(events, "PUT", b"/app/a", b"2")
        expect(events, "DELETE", b"/app/a", None)
    cancel_replay()

    lease = client.lease(300)
    client.put("/app/leased", "x", lease)
    assert int(expect(live, "PUT", b"/app/leased", b"x")["lease"]) == lease.id
    assert lease.refresh() == 300
    assert 0 < lease.ttl() <= 300
    assert lease.keys() == [b"/app/leased"]
    lease.revoke()
    expect(live, "DELETE", b"/app/leased", None)
    assert lease.refresh() == -1
    cancel_live()


for api_path in "/v3/", "/v3beta/":
    work(Etcd3Client(host, int(port), api_path=api_path))

print("ok")
