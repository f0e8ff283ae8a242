package faults

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAClusterWithTheSameFlagsAtLearnedAddressesGetsNoPasswordAndNoCall(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		// password is root's in the other cluster. Without one, both have auth off.
		password string
		writes   int
		// lost is how many founders our cluster has removed before the proxy starts.
		lost int
	}{
		"with another password":       {password: "another", writes: 40},
		"with a founder that we lost": {password: "another", writes: 40, lost: 1},
		"with ours and few writes":    {password: rootPassword, writes: 1},
		"with its history compacted":  {writes: 40},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// The members take turns at two sets of data. The proxy knows the first by a link alone.
			etcd := rig.Cluster(t, 2+c.lost, rig.EtcdOptions{
				Flags: []string{cheapLogins, "--heartbeat-interval=50", "--election-timeout=500", "--initial-cluster-token=shared", "--strict-reconfig-check=false"},
			})
			first, learned := etcd.Members[0], etcd.Members[1]
			spare := []string{filepath.Join(t.TempDir(), "0"), filepath.Join(t.TempDir(), "1"), filepath.Join(t.TempDir(), "2")}
			swap := func() {
				for i, m := range etcd.Members {
					_ = m.Stop() // etcd exits by its signal, which is reported as an error.
					m.DataDir, spare[i] = spare[i], m.DataDir
				}
				etcd.Start()
			}
			theirs := etcd.Client()
			fill(t, theirs, c.writes, 0)
			deleted, err := theirs.Delete(rig.Bounded(t), prefix, clientv3.WithPrefix())
			require.NoError(t, err)
			rig.Compact(t, theirs, deleted.Header.Revision)
			given := rig.NewLink(t, first.Addr)
			options := rig.ProxyOptions{Endpoints: []string{given.Addr}}
			if c.password != "" {
				rig.EnableAuth(t, theirs, c.password)
				options.Cluster = rootLogin
			}
			swap()
			ours := first.Client()
			for _, m := range etcd.Members[2:] {
				etcd.MoveLeader(first, (*rig.Etcd).Client)
				status, err := ours.Status(rig.Bounded(t), m.Addr)
				require.NoError(t, err)
				rig.Must(t)(ours.MemberRemove(rig.Bounded(t), status.Header.MemberId))
			}
			fill(t, ours, 5, 0)
			if c.password != "" {
				rig.EnableAuth(t, ours, rootPassword)
			}
			proxy := rig.StartProxy(t, options)
			awaitStatus(t, proxy, "the member list", func(s proxyStatus) bool { return len(s.Members) == 2 })

			sever(given)
			swap()
			awaitReason(t, proxy, learned.Addr+": another etcd could have its IDs")
			requireRefusal(t, proxy)
			require.Zero(t, callsOn(first)+callsOn(learned))
		})
	}
}

func TestAFounderThatHasRestartedIsStillUsedWithAuthOn(t *testing.T) {
	t.Parallel()
	etcd := rig.Cluster(t, 3, rig.EtcdOptions{Flags: []string{cheapLogins}})
	fill(t, etcd.Client(), 3, 0)
	rig.EnableAuth(t, etcd.Client(), rootPassword)
	given := rig.NewLink(t, etcd.Members[0].Addr)
	etcd.Members[0].Flags = []string{"--advertise-client-urls=http://" + given.Addr}
	restart := func(m *rig.Etcd) {
		_ = m.Stop() // etcd exits by its signal, which is reported as an error.
		m.Start()
		m.WaitReady()
	}
	restart(etcd.Members[0])
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{given.Addr}, Cluster: rootLogin})

	// Each forgets the proxy's token. Nothing but the proxy's own visits makes it get another.
	for _, m := range etcd.Members[1:] {
		restart(m)
	}
	logins := func() float64 { return etcd.Members[0].Metric(`grpc_server_handled_total{grpc_method="Authenticate"}`) }
	before := logins()
	rig.Eventually(t, "a new login", func() bool { return logins() > before })
	sever(given)
	rig.Eventually(t, "another member to be used", func() bool { return inUse(t, proxy, etcd) != etcd.Members[0] })
	proxy.WaitReady()
	fill(t, rootAt(t, proxy.Addr), 1, 0)
}
