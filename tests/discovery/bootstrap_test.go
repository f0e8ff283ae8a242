package discovery

import (
	"fmt"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestThreeMembersFormACluster(t *testing.T) {
	t.Parallel()
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{Site: "log"})
	token := d.Mint(3)
	requireCluster(t, join(t, d, token, "a"), join(t, d, token, "b"), join(t, d, token, "c"))

	late := join(t, d, token, "late")
	late.WaitLogged("cluster is full")
	require.Error(t, exitOf(t, late))
	require.Equal(t, 3.0, requests(d, "register", "ok"))
	require.Zero(t, d.Metric(`caddy_etcd_discovery_requests_total{outcome="unavailable"}`))
	require.Zero(t, d.Metric(`caddy_etcd_discovery_requests_total{outcome="invalid"}`))
	require.NotContains(t, d.Log(), token)
}

func exitOf(t *testing.T, member *rig.Joiner) error {
	t.Helper()
	rig.Eventually(t, member.Name+" to exit", func() bool { return !member.Running() })
	return member.Stop()
}

func TestThreeMembersFormAClusterOverTLS(t *testing.T) {
	t.Parallel()
	cert := newCertificate(t)
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{Site: cert.directive(), TLS: cert.trust})
	_, link := d.Request(http.MethodPost, "/new", "")
	token := path.Base(link)
	require.Equal(t, "https://"+d.Addr+"/"+token, link)
	flags := []string{"--discovery-insecure-transport=false", "--discovery-cacert=" + cert.cert}
	requireCluster(t, join(t, d, token, "a", flags...), join(t, d, token, "b", flags...), join(t, d, token, "c", flags...))
}

func TestTenMembersRaceForThreeSlots(t *testing.T) {
	store := startStore(t)
	services := []*rig.Discovery{startOn(t, store, ""), startOn(t, store, "")}
	token := services[0].Mint(3)
	// Members wait at a frozen service, so that all of them find the token empty.
	for _, d := range services {
		d.Freeze()
	}
	var members []*rig.Joiner
	for i := range 10 {
		members = append(members, join(t, services[i%2], token, fmt.Sprint("m", i), "--discovery-request-timeout=1m", "--discovery-dial-timeout=1m"))
	}
	for _, m := range members {
		m.WaitLogged("Bootstrapping cluster using v3 discovery")
	}
	for _, d := range services {
		d.Thaw()
	}

	services[0].WaitRegistered(token, 3)
	won := listV2(t, services[0], token)
	require.Equal(t, won, listV2(t, services[1], token))
	var winners []*rig.Joiner
	for _, m := range members {
		if slices.Contains(won, m.Name+"=http://"+m.PeerAddr) {
			winners = append(winners, m)
			continue
		}
		m.WaitLogged("discovery: cluster is full")
		require.Error(t, exitOf(t, m))
	}
	require.Len(t, winners, 3)
	requireCluster(t, winners...)
}

func TestBootstrapOutlivesTroubleAtTheService(t *testing.T) {
	t.Parallel()
	troubles := map[string]func(*testing.T, *rig.Discovery, *rig.Etcd){
		"reload": func(t *testing.T, d *rig.Discovery, store *rig.Etcd) {
			require.NoError(t, d.Reconfigure(rig.DiscoveryOptions{Cluster: "endpoints " + store.Addr, Handler: "max_size 5"}))
			// The old admin endpoint resets what it accepts while it stops.
			waitLogged(t, d.Caddy, "stopped previous server")
			require.Zero(t, requests(d, "wait", "ended"), "the watches must stay open")
		},
		"stop and start": func(t *testing.T, d *rig.Discovery, _ *rig.Etcd) {
			require.NoError(t, d.Stop(), "waiting members must not hold up the exit")
			d.Restart()
		},
		// The members resume at a revision that neither etcd nor the mirror has.
		"kill, compaction and start": func(t *testing.T, d *rig.Discovery, store *rig.Etcd) {
			d.Kill()
			discardHistory(t, store.Client())
			d.Restart()
		},
		"compaction": func(t *testing.T, d *rig.Discovery, store *rig.Etcd) {
			rev := discardHistory(t, store.Client())
			rig.Eventually(t, "the mirror to be compacted", func() bool { return d.Metric("caddy_etcd_compact_revision") == float64(rev) })
		},
		"restart of its etcd": func(_ *testing.T, _ *rig.Discovery, store *rig.Etcd) {
			_ = store.Stop() // etcd's status after a signal is never clean.
			store.Start()
			store.WaitReady()
		},
	}
	for name, trouble := range troubles {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := startStore(t)
			d := startOn(t, store, "")
			token := d.Mint(3)
			a, b := join(t, d, token, "a"), join(t, d, token, "b")
			rig.Eventually(t, "both members to watch", func() bool { return d.Metric("caddy_etcd_watches") == 2 })
			trouble(t, d, store)
			d.WaitReady()
			requireCluster(t, a, b, join(t, d, token, "c"))
		})
	}
}

// discardHistory compacts past all that has been written, and returns the revision that it kept.
func discardHistory(t *testing.T, store *clientv3.Client) (rev int64) {
	t.Helper()
	for range 3 {
		rev = rig.Put(t, store, "unrelated", "")
	}
	rig.Compact(t, store, rev)
	return rev
}

func TestADeadMembersSlotGoesToItsReplacement(t *testing.T) {
	t.Parallel()
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{})
	token := d.Mint(3)
	dead := join(t, d, token, "dead")
	dead.WaitLogged(waiting)
	dead.Kill()
	a := join(t, d, token, "a")
	a.WaitLogged(waiting)

	// etcd never forgets a peer that it has seen, so it has to start over.
	a.Kill()
	slot := v2(t, http.StatusOK, http.MethodGet, d.URL+"/"+token, "").Node.Nodes[0]
	freed := v2(t, http.StatusOK, http.MethodDelete, d.URL+"/"+token+"/"+path.Base(slot.Key), "")
	require.Equal(t, "dead=http://"+dead.PeerAddr, freed.PrevNode.Value)
	a.Restart()
	requireCluster(t, a, join(t, d, token, "b"), join(t, d, token, "c"))
}

func TestAMemberLeftWaitingPastAFreedSlotJoinsOnceEmptied(t *testing.T) {
	t.Parallel()
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{})
	token, data := d.Mint(3), filepath.Join(t.TempDir(), "data")
	register(t, d, token, 1)
	a := join(t, d, token, "a", "--data-dir="+data)
	a.WaitLogged(waiting)
	v2(t, http.StatusOK, http.MethodDelete, d.URL+"/"+token+"/1", "")
	b, c := join(t, d, token, "b"), join(t, d, token, "c")
	a.WaitLogged("cluster ID mismatch")

	a.Kill()
	require.NoError(t, os.RemoveAll(data))
	a.Restart()
	requireCluster(t, a, b, c)
}

func TestADuplicateMemberIsRefusedWithItsCause(t *testing.T) {
	t.Parallel()
	d := rig.StartDiscovery(t, rig.DiscoveryOptions{})
	token := d.Mint(2)
	a := join(t, d, token, "a")
	a.WaitLogged(waiting)
	for cause, duplicate := range map[string]*rig.Joiner{
		"duplicate member: the name":           join(t, d, token, "a"),
		"which etcd derives from the peer URL": join(t, d, token, "other", "--initial-advertise-peer-urls=http://"+a.PeerAddr),
	} {
		duplicate.WaitLogged(cause)
		duplicate.Kill()
		require.Contains(t, d.Log(), cause)
		require.Contains(t, page(t, d.URL+"/"+token), cause)
	}
	requireCluster(t, a, join(t, d, token, "b"))
}

func TestAMemberWithAnUnknownTokenExits(t *testing.T) {
	t.Parallel()
	member := join(t, rig.StartDiscovery(t, rig.DiscoveryOptions{}), unknownToken, "a")
	member.WaitLogged("size key not found")
	require.Error(t, exitOf(t, member))
}
