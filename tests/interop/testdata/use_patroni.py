"""A leader election and a failover with Patroni's etcd3 store. Arguments: [user, password,] host, port."""

import faulthandler
import logging
import sys

from patroni.dcs.etcd3 import Etcd3

faulthandler.dump_traceback_later(30, exit=True)
*login, host, port = sys.argv[1:]

# Patroni logs a broken watch and lists again, which would hide it from the checks.
errors = []
recorder = logging.Handler(logging.ERROR)
recorder.emit = lambda record: errors.append(record.getMessage())
logging.basicConfig(handlers=[recorder, logging.StreamHandler()])


def join(name):
    node = Etcd3({
        "host": f"{host}:{port}", "namespace": "/service/", "scope": "db", "name": name,
        "ttl": 300, "loop_wait": 10, "retry_timeout": 20,
        **dict(zip(["username", "password"], login)),
    })
    node.get_cluster()
    assert node.touch_member({"state": "running"})
    return node


def wait_until(node, condition):
    """A node learns of the other's writes only through its watch."""
    while not condition(node.get_cluster(True)):
        node.event.wait(0.01)
        node.event.clear()


def leader(cluster):
    return cluster.leader and cluster.leader.name


a, b = join("a"), join("b")
# Patroni moves to whatever MemberList names.
assert a._client.machines == [f"http://{host}:{port}"], a._client.machines
wait_until(a, lambda cluster: sorted(member.name for member in cluster.members) == ["a", "b"])

assert a.initialize(sysid="1")
assert not b.initialize(sysid="2")
assert a.set_config_value('{"ttl": 300}')
wait_until(b, lambda cluster: cluster.config and cluster.config.data == {"ttl": 300})

assert a.attempt_to_acquire_leader()
assert not b.attempt_to_acquire_leader()
wait_until(b, lambda cluster: leader(cluster) == "a")
lease = a._lease
assert a._client.lease_keepalive(lease) == "300"
assert a.update_leader(None)
assert a._lease == lease

a._client.call_rpc("/lease/revoke", {"ID": lease})
wait_until(b, lambda cluster: not leader(cluster) and [member.name for member in cluster.members] == ["b"])
assert a._client.lease_keepalive(lease) is None
assert b.attempt_to_acquire_leader()
wait_until(a, lambda cluster: leader(cluster) == "b")

assert not errors, errors
print("ok")
