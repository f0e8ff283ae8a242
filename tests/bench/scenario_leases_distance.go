package main

import (
	"context"
	"fmt"
	"time"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	mostHolders    = measure{Name: "most holders with no lease lost", Unit: asCount, Target: atLeast(1, etcd)}
	streamsForMost = measure{Name: "streams open on etcd for those", Unit: asCount}
)

// holderCounts are tried in turn, until a lease is lost.
var holderCounts = []int{3000, 9000, 12_000, 15_000}

func distantHoldersScenario(roundTrip time.Duration) scenario {
	return scenario{
		name:     fmt.Sprint("holders-", roundTrip),
		about:    fmt.Sprint("ever more clientv3 holders of 10 s leases on a follower, with ", roundTrip, " between three members, as the leader moves"),
		peers:    []peer{proxy, etcd},
		measures: []measure{mostHolders, streamsForMost},
		run:      func(t *trial) { runDistantHolders(t, roundTrip) },
	}
}

func runDistantHolders(t *trial, roundTrip time.Duration) {
	const ttl = 10 * time.Second
	t.etcd.Kill()
	cluster := rig.Cluster(t, 3, rig.EtcdOptions{Fsync: !t.NoFsync, PeerRoundTrip: roundTrip})
	follower := cluster.Follower()
	t.etcd, t.etcdMeter = follower, &meter{name: "etcd", process: follower.Process}
	t.serve(rig.ProxyOptions{})
	t.record(mostHolders, 0)

	var all []*rig.Holders
	held := 0
	for _, count := range holderCounts {
		all = append(all, rig.StartHolders(t, t.addr, t.size(count)-held, ttl))
		held = t.size(count)
		t.phase(fmt.Sprint("hold-", held), func(ctx context.Context) error { return sleep(ctx, ttl) })
		var streams float64
		for _, member := range cluster.Members {
			streams += keepAliveStreams(member)
		}

		cluster.MoveLeader(cluster.Besides(follower, cluster.Leader())[0], (*rig.Etcd).Client)
		// A new leader gives each lease a second more than its TTL, and takes a moment to end it.
		t.phase(fmt.Sprint("moved-", held), func(ctx context.Context) error { return sleep(ctx, ttl+2*time.Second) })
		lost := 0
		for _, holders := range all {
			lost += holders.Lost(follower)
		}
		t.Logf("%d holders have lost %d leases, on %.0f streams", held, lost, streams)
		if lost > 0 {
			return
		}
		t.record(mostHolders, float64(held))
		t.record(streamsForMost, streams)
	}
}
