package main

import (
	"context"
	"net"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// connectionsScenario has a target for the memory of a connection, as a share of etcd's.
func connectionsScenario(name string, secure bool, share float64) scenario {
	few := measure{Name: "RSS for each of 1,500", Unit: inBytes}
	some := measure{Name: "RSS for each of 8,000", Unit: inBytes, Target: atMost(share, etcd)}
	many := measure{Name: "RSS for each of 15,000", Unit: inBytes}
	growth := measure{Name: "each of 15,000, over each of 1,500", Unit: inTimes, Target: upTo(1)}
	connect := measure{Name: "CPU to connect and watch", Unit: inSeconds}
	return scenario{
		name:     name,
		about:    "1,500, 8,000 and then 15,000 connections with one watch each, and one event on each",
		peers:    []peer{proxy, etcd},
		tls:      secure,
		measures: []measure{few, some, many, growth, connect},
		run: func(t *trial) {
			idle, most := t.serve(rig.ProxyOptions{}), t.size(15_000)
			l := newLedger(workload{}, most)
			f, w := t.newFleet(l, shape{watches: most, streams: most, connections: most}), t.newWriter(l)
			var connectCPU float64
			growTo := func(m measure, n int) (rssOfEach float64) {
				connectCPU += t.phase("connect", func(ctx context.Context) error { return f.grow(ctx, n) }).cpu
				// A connection that has never carried an event may not have its buffers yet.
				c := t.phase("deliver", func(ctx context.Context) error {
					if err := w.fill(ctx, l.len(), n); err != nil {
						return err
					}
					return f.drain(ctx)
				})
				rssOfEach = (c.end.rss - idle.rss) / float64(n)
				t.record(m, rssOfEach)
				return rssOfEach
			}
			first := growTo(few, t.size(1500))
			growTo(some, t.size(8000))
			t.record(growth, growTo(many, most)/first)
			t.record(connect, connectCPU/float64(most))
		},
	}
}

var (
	handshakesStall = measure{Name: "live watcher's worst delay", Unit: inSeconds, Grows: true}
	handshakesTime  = measure{Name: "time to connect and watch", Unit: inSeconds, Grows: true}
)

var handshakesScenario = scenario{
	name:     "handshakes",
	about:    "8,000 TLS clients connect, 2,000 at a time, and watch a key each, beside a live watcher",
	peers:    []peer{proxy, etcd},
	tls:      true,
	measures: []measure{handshakesStall, handshakesTime},
	run: func(t *trial) {
		t.serve(rig.ProxyOptions{})
		n, atOnce, live := t.size(8000), t.size(2000), t.newBystander(1)
		s := t.newSwarm(newLedger(workload{}, 0), n, n)
		t.phase("prepare", func(ctx context.Context) error { return inOrder(ctx, live.create, live.ping) })
		c := t.phase("connect", func(ctx context.Context) error {
			return alongside(ctx, func(ctx context.Context) error {
				if err := s.connect(ctx, atOnce); err != nil {
					return err
				}
				return s.open(ctx, atOnce)
			}, live.pingSteadily)
		})
		t.record(handshakesStall, live.worst.Seconds())
		t.record(handshakesTime, c.wall)
	},
}

var reloadDials = measure{Name: "new connections", Unit: asCount, Target: upTo(0)}

var reloadScenario = scenario{
	name:     "reload",
	about:    "1,000 clients with a watch each make a call, after each of three reloads that change another site",
	peers:    []peer{proxy},
	measures: []measure{reloadDials},
	run:      runReload,
}

func runReload(t *trial) {
	t.serve(rig.ProxyOptions{})
	const reloads = 3
	var dials atomic.Int64
	counted := grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		dials.Add(1)
		return new(net.Dialer).DialContext(ctx, "tcp", addr)
	})
	n := t.size(1000)
	l := newLedger(workload{}, reloads*n)
	watchers, writers := make([]pb.WatchClient, n), make([]*writer, n)
	for i := range n {
		conn := t.dial(t.addr, counted)
		watchers[i], writers[i] = pb.NewWatchClient(conn), &writer{trial: t, ledger: l, kv: pb.NewKVClient(conn)}
	}
	f := t.newFleetOn(watchers, l, n, n)
	t.phase("connect", f.create)
	for range reloads {
		options := t.proxy.Options
		options.Sites = "http://" + rig.Addr(t) + " {\nrespond other\n}"
		t.phase("reload", func(ctx context.Context) error {
			if err := t.proxy.Reconfigure(options); err != nil {
				return err
			}
			if err := inParallel(ctx, n, maxCreating, func(ctx context.Context, i int) error { return writers[i].put(ctx, i) }); err != nil {
				return err
			}
			return f.drain(ctx)
		})
	}
	t.record(reloadDials, float64(dials.Load()-int64(n)))
}
