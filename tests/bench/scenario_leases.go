package main

import (
	"context"
	"fmt"
	"math"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	leaseStreams = measure{Name: "streams open on etcd", Unit: asCount, Grows: true, Target: upTo(32)}
	leaseP50     = measure{Name: "p50 reply time", Unit: inSeconds}
	leaseP99     = measure{Name: "p99 reply time", Unit: inSeconds, Target: upTo(1)}
	leaseCPU     = measure{Name: "CPU per keep-alive", Unit: inSeconds}
	leasesLost   = measure{Name: "leases lost", Unit: asCount, Grows: true, Target: upTo(0)}
)

// A leaseLoad is a number of leases, each renewed once a period for a span.
type leaseLoad struct {
	leases, streams   int
	ttl, period, span time.Duration
}

func keepAlivesScenario(strict bool) scenario {
	return leaseScenario("keepalives", "10,000 leases renewed each second over 1,000 streams", strict, func(t *trial) leaseLoad {
		return leaseLoad{t.size(10_000), t.size(1000), time.Minute, time.Second, max(3*time.Second, t.span(20*time.Second))}
	})
}

func leasesHeldScenario(strict bool) scenario {
	return leaseScenario("leases-held", "100,000 leases of 30 s held for two minutes", strict, func(t *trial) leaseLoad {
		ttl := max(3*time.Second, t.span(30*time.Second).Round(time.Second))
		// clientv3 renews after a third of the TTL.
		return leaseLoad{t.size(100_000), t.size(1000), ttl, ttl / 3, 4 * ttl}
	})
}

func leaseScenario(name, about string, strict bool, load func(*trial) leaseLoad) scenario {
	sc := scenario{name: name, about: about, peers: usualPeers, measures: []measure{leaseStreams, leaseP50, leaseP99, leaseCPU, leasesLost}}
	var options rig.ProxyOptions
	if strict {
		sc.name, sc.about, sc.peers = name+"-strict", about+", in strict mode", []peer{proxy}
		options.Cluster = "leases strict"
	}
	sc.run = func(t *trial) {
		t.serve(options)
		runLeases(t, load(t))
	}
	return sc
}

func runLeases(t *trial, load leaseLoad) {
	// Renewals start first: the early leases would not outlast the granting.
	h := t.startHolders(load)
	t.longPhase("grant", 3, h.grant)

	var streams float64
	var times []time.Duration
	c := t.longPhase("hold", 1+int(math.Ceil(float64(load.span)/float64(t.TimeCap))), func(ctx context.Context) error {
		h.startTiming()
		defer func() { times = h.replyTimes() }()
		for end := time.Now().Add(load.span); time.Now().Before(end); {
			if err := sleep(ctx, time.Second); err != nil {
				return err
			}
			streams = max(streams, keepAliveStreams(t.etcd))
		}
		return nil
	})
	t.record(leaseStreams, streams)
	if len(times) > 0 {
		t.record(leaseP50, times[len(times)/2].Seconds())
		t.record(leaseP99, times[len(times)*99/100].Seconds())
		t.record(leaseCPU, c.cpu/float64(t.progress.Load()))
	}

	var alive int
	t.phase("count", func(ctx context.Context) error {
		resp, err := pb.NewLeaseClient(t.dial(t.etcd.Addr)).LeaseLeases(ctx, &pb.LeaseLeasesRequest{})
		alive = len(resp.GetLeases())
		return err
	})
	t.exitIfStopped()
	t.record(leasesLost, float64(max(load.leases-alive, h.toldLost())))
}

func keepAliveStreams(e *rig.Etcd) float64 {
	const series = `grpc_server_%s_total{grpc_method="LeaseKeepAlive"}`
	// In this order, a stream that is replaced between the two is not counted twice.
	started := e.Metric(fmt.Sprintf(series, "started"))
	return started - e.Metric(fmt.Sprintf(series, "handled"))
}
