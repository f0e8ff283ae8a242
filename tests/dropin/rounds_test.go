package dropin

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// statusMembers returns the IDs in the rows of "endpoint status --cluster", and how etcdctl exited.
func statusMembers(t *testing.T, flags []string) (ids []uint64, _ error) {
	out, exit := try(t, "etcdctl", append(flags, "endpoint", "status", "--cluster", "-w", "json")...)
	var rows []struct {
		Status struct {
			Header struct {
				Member uint64 `json:"member_id"`
			}
		}
	}
	for line := range strings.Lines(out) {
		if strings.HasPrefix(line, "[") {
			require.NoError(t, json.Unmarshal([]byte(line), &rows), out)
		}
	}
	for _, row := range rows {
		ids = append(ids, row.Status.Header.Member)
	}
	return ids, exit
}

func TestHealthAndStatusOfTheClusterHaveARowForEachMember(t *testing.T) {
	cluster := newCluster(t, 3)
	rig.EnableAuth(t, cluster.Client(), "secret")
	const login = "username root\npassword secret"
	upper := rig.StartProxy(t, rig.ProxyOptions{Endpoints: cluster.Endpoints()[:1], Cluster: login})
	lower := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{upper.Addr}, Cluster: login, Handler: "reads mirror\nnamespace /tenant/", GoServer: true})
	at := func(addr string) []string { return []string{"--endpoints", addr, "--user=root:secret"} }
	compare := func(healthy int) {
		t.Helper()
		wantIDs, wantExit := statusMembers(t, append(at(cluster.Members[0].Addr), "--dial-timeout=1s"))
		require.Equal(t, healthy == 3, wantExit == nil)
		for _, proxy := range []*rig.Proxy{upper, lower} {
			out, err := try(t, "etcdctl", append(at(proxy.Addr), "endpoint", "health", "--cluster")...)
			require.Equal(t, healthy, strings.Count(out, " is healthy"), out)
			require.Equal(t, 3-healthy, strings.Count(out, " is unhealthy"), out)
			ids, exit := statusMembers(t, at(proxy.Addr))
			require.Len(t, ids, healthy)
			if healthy == 3 {
				require.NoError(t, err, out)
				require.NoError(t, exit)
				require.ElementsMatch(t, wantIDs, ids)
			} else {
				require.EqualError(t, err, "exit status 1")
				require.Contains(t, out, `member "m1"`)
				require.NotContains(t, out, cluster.Members[1].Addr)
				require.EqualError(t, exit, "exit status 1")
			}
		}
	}
	compare(3)
	cluster.Members[1].Kill()
	cluster.Leader()
	upper.WaitReady()
	lower.WaitReady()
	compare(2)

	// Nobody else hears of the dead member.
	run(t, "etcdctl", append(at(upper.Addr), "member", "list")...)
	for _, probe := range []string{"health", "status", "health", "status", "health"} {
		run(t, "etcdctl", append(at(upper.Addr), "endpoint", probe)...)
	}
	var clients []*clientv3.Client
	for range 3 {
		client := rig.ClientWith(t, clientv3.Config{Endpoints: []string{upper.Addr}, Username: "root", Password: "secret"})
		require.NoError(t, client.Sync(rig.Bounded(t)))
		require.Subset(t, []string{"http://" + upper.Addr}, client.Endpoints())
		clients = append(clients, client)
	}
	for range 3 {
		for _, client := range clients {
			rig.Must(t)(client.Get(rig.Bounded(t), "health"))
		}
	}
	// clientv3 makes a new connection for each Status.
	for range 3 {
		rig.Must(t)(clients[0].Status(rig.Bounded(t), upper.Addr))
	}
}
