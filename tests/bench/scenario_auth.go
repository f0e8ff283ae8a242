package main

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var (
	tenantLoad   = measure{Name: "etcd's CPU", Unit: inSeconds, Grows: true, Target: atMost(1.0/20, etcd)}
	tenantCreate = measure{Name: "CPU to create", Unit: inSeconds, Grows: true, Target: atMost(0.3, etcd)}
)

func tenantScenario(tokens tokenKind) scenario {
	return scenario{
		name:     "tenant-" + string(tokens),
		about:    "a user with rights on one prefix makes 1,000,000 unique watches on 100 streams, over TLS",
		peers:    []peer{proxy, etcd},
		tls:      true,
		tokens:   tokens,
		measures: []measure{tenantLoad, tenantCreate, keysRSS},
		run: func(t *trial) {
			idle, watches := t.serve(rig.ProxyOptions{}), t.size(1_000_000)
			f := t.newFleet(newLedger(workload{}, t.steadyPuts()), manyWatches(watches))
			c := t.phase("create", f.create)
			created := float64(f.requested())
			t.record(tenantLoad, c.etcdCPU)
			t.record(tenantCreate, c.cpu)
			if !t.capped() {
				c, _ = f.deliver("deliver", t.steadyPuts(), steadyRate, watches)
			}
			t.record(keysRSS, (c.end.rss-idle.rss)/created)
		},
	}
}

var (
	loginsLoad = measure{Name: "etcd's CPU per client", Unit: inSeconds, Target: atMost(0.25, etcd)}
	loginsCPU  = measure{Name: "CPU per client", Unit: inSeconds}
	loginsRSS  = measure{Name: "RSS per client", Unit: inBytes, Target: atMost(0.25, etcd)}
)

func loginsScenario(tokens tokenKind) scenario {
	return scenario{
		name:     "logins-" + string(tokens),
		about:    "8,000 TLS clients, each with its own login, connect and watch a key, and get one event",
		peers:    []peer{proxy, etcd},
		tls:      true,
		tokens:   tokens,
		measures: []measure{loginsLoad, loginsCPU, loginsRSS},
		run:      runLogins,
	}
}

// logInClients is a phase that gives n clients a login and a connection each. They connect on
// first use, so idle is what the peer uses without them.
func (t *trial) logInClients(n int) (clients []pb.WatchClient, idle usage) {
	idle = t.phase("log in", func(ctx context.Context) error {
		tokens, err := t.distinctLogins(ctx, n)
		for _, token := range tokens {
			clients = append(clients, pb.NewWatchClient(t.dial(t.addr, as(token))))
		}
		return err
	}).end
	return clients, idle
}

func runLogins(t *trial) {
	t.serve(rig.ProxyOptions{})
	n := t.size(8000)
	clients, idle := t.logInClients(n)
	l := newLedger(workload{}, n)
	f, w := t.newFleetOn(clients, l, n, n), t.newWriter(l)
	c := t.phase("connect", f.create)
	t.record(loginsLoad, c.etcdCPU/float64(n))
	t.record(loginsCPU, c.cpu/float64(n))
	c = t.phase("deliver", func(ctx context.Context) error {
		if err := w.fill(ctx, 0, n); err != nil {
			return err
		}
		return f.drain(ctx)
	})
	t.record(loginsRSS, (c.end.rss-idle.rss)/float64(n))
}

var (
	readerSeedTime  = measure{Name: "start to ready", Unit: inSeconds, Grows: true}
	readerSeedRatio = measure{Name: "that, over a snapshot's", Unit: inTimes, Grows: true, Target: upTo(5)}
	readerSeedLoad  = measure{Name: "etcd's CPU meanwhile", Unit: inSeconds, Grows: true}
	readerSeedPuts  = measure{Name: "puts meanwhile, of 1,000 a second", Unit: perSecond, Target: &target{Plus: 0.95 * steadyRate, AtLeast: true}}
	readerSeedStall = measure{Name: "the slowest of those", Unit: inSeconds}
)

var readerSeedScenario = scenario{
	name:     "seed-reader",
	about:    "a proxy starts in front of 100,000 revisions as root, and another as a user that may only read, under 1,000 puts a second",
	peers:    []peer{proxy},
	tokens:   simpleTokens,
	measures: []measure{readerSeedTime, readerSeedRatio, readerSeedLoad, readerSeedPuts, readerSeedStall},
	run:      runReaderSeed,
}

func runReaderSeed(t *trial) {
	revisions, keys := t.size(100_000), t.size(10_000)
	l := newLedger(workload{}, revisions)
	history := t.newWriter(l)
	t.longPhase("write", 2, func(ctx context.Context) error { return history.flood(ctx, revisions, historyWriters, keys) })

	seedAs := func(user string) (c cost, meanwhile *ledger) {
		meanwhile = newLedger(workload{space: 1}, t.putsWithin(1, steadyRate))
		w, start := t.newWriter(meanwhile), time.Now()
		t.serve(rig.ProxyOptions{NoWait: true, Cluster: "username " + user + "\npassword " + password})
		launch := time.Since(start)
		c = t.phase("seed as "+user, func(ctx context.Context) error {
			ready := func(ctx context.Context) error { return until(ctx, 5*pollInterval, t.proxy.Ready) }
			return alongside(ctx, ready, w.steadily(steadyRate, keys))
		})
		if user != "root" {
			t.record(readerSeedPuts, float64(meanwhile.len())/c.wall)
		}
		c.wall += launch.Seconds()
		checkSeeded(t, l, "check "+user)
		return c, meanwhile
	}
	snapshot, _ := seedAs("root")
	replay, puts := seedAs("mirror")
	t.record(readerSeedTime, replay.wall)
	t.record(readerSeedRatio, replay.wall/snapshot.wall)
	t.record(readerSeedLoad, replay.etcdCPU)
	var slowest int64
	for seq := range puts.len() {
		slowest = max(slowest, puts.puts[seq].settled.Load()-puts.puts[seq].sent.Load())
	}
	t.record(readerSeedStall, time.Duration(slowest).Seconds())
}
