package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	// directLives is how many clients etcd is measured on. It could not log many more in within a lease's time.
	directLives = 50
	// livesStarting is how many clients start at a time. They all come back at once.
	livesStarting = 100
	lifeLease     = 30 * time.Second
	// A client lists and watches the keys of one group. Each change is to the next group.
	lifeGroups, keysOfGroup = 10, 10
	changeInterval          = 500 * time.Millisecond
)

var (
	lifeClients  = measure{Name: "clients", Unit: asCount}
	lifeBcrypts  = measure{Name: "logins at etcd per client", Unit: asCount}
	lifeProxyCPU = measure{Name: "both proxies' CPU per client", Unit: inSeconds}
	lifeRSS      = measure{Name: "peak RSS per client", Unit: inBytes}
	lifeReturn   = measure{Name: "time until all are back", Unit: inSeconds, Grows: true}
	lifeLost     = measure{Name: "leases lost", Unit: asCount, Target: upTo(0)}
)

var (
	lifeScenario = life{clients: 8000, users: 10, target: atMost(1.0/50, etcd)}.scenario("life",
		"8,000 clientv3 clients with TLS and ten passwords log in, list, watch, hold a lease, lose the proxy and come back through another")
	unsharedLifeScenario = life{clients: 200, users: 200}.scenario("life-unshared", "the same for 200 clients with a password each")
)

// A life is all that a client does, from its first login until a lease's time after it has lost its
// server. The figures count all that etcd and the proxies do in that time, and the proxies' start.
// A missed or repeated event condemns the trial.
type life struct {
	clients, users int
	target         *target
}

func (l life) load() measure {
	return measure{Name: "etcd's CPU per client", Unit: inSeconds, Target: l.target}
}

func (l life) scenario(name, about string) scenario {
	return scenario{
		name: name, about: about, peers: []peer{proxy, etcd}, tls: true, tokens: simpleTokens, run: l.run,
		measures: []measure{l.load(), lifeLost, lifeClients, lifeBcrypts, lifeProxyCPU, lifeRSS, lifeReturn},
	}
}

func (l life) run(t *trial) {
	n := t.size(l.clients)
	if t.peer == etcd {
		n = t.size(directLives)
	}
	t.addUsers(l.users, bcrypt.DefaultCost)
	p := &population{trial: t, users: l.users, clients: make([]lifeClient, n)}
	t.Cleanup(p.close)
	p.seed()
	etcdBefore, loginsBefore := t.etcdMeter.read(), t.loginsAtEtcd()

	// The spare proxy starts with no token, as it would after an upgrade.
	spareIdle := t.serve(rig.ProxyOptions{})
	spare, spareAddr, spareProxy := t.server, t.addr, t.proxy
	idle := t.serve(rig.ProxyOptions{})
	first := t.server
	p.balancer.moveTo(t.addr)
	joined := t.longPhase("join", 2, p.changing(p.join))

	t.exitIfStopped()
	if t.peer == proxy {
		first.read()
		t.proxy.Kill()
	}
	t.server, t.addr, t.proxy = spare, spareAddr, spareProxy
	lostAt := time.Now()
	p.balancer.moveTo(t.addr)
	back := t.phase("come back", p.changing(p.comeBack))
	t.record(lifeReturn, back.wall)
	held := t.phase("hold", p.changing(func(ctx context.Context) error {
		return sleep(ctx, time.Until(lostAt.Add(t.span(lifeLease+2*time.Second))))
	}))
	t.phase("drain", p.drain)

	t.exitIfStopped()
	each := func(m measure, total float64) { t.record(m, total/float64(n)) }
	each(l.load(), t.etcdMeter.read().cpu-etcdBefore.cpu)
	each(lifeBcrypts, t.loginsAtEtcd()-loginsBefore)
	each(lifeRSS, max(joined.peakRSS-idle.rss, back.peakRSS-spareIdle.rss, held.peakRSS-spareIdle.rss))
	if t.peer == proxy {
		each(lifeProxyCPU, first.read().cpu+spare.read().cpu)
	}
	t.record(lifeClients, float64(n))
	t.record(lifeLost, float64(p.leasesLost()))
}

func (t *trial) loginsAtEtcd() float64 {
	return t.etcd.Metric(`grpc_server_started_total{grpc_method="Authenticate"}`)
}

// A balancer dials one server at a time for all clients. A real one would take twice the open files.
type balancer struct {
	mu    sync.Mutex
	addr  string
	conns []net.Conn
}

func (b *balancer) dial(ctx context.Context, _ string) (net.Conn, error) {
	b.mu.Lock()
	addr := b.addr
	b.mu.Unlock()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err == nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.conns = append(b.conns, conn)
	}
	return conn, err
}

// moveTo closes every connection, which is also how the clients of etcd itself lose their server.
func (b *balancer) moveTo(addr string) {
	b.mu.Lock()
	old := b.conns
	b.addr, b.conns = addr, nil
	b.mu.Unlock()
	for _, conn := range old {
		_ = conn.Close() // Its client may have closed it.
	}
}

// A population is the clients of a life.
type population struct {
	trial    *trial
	users    int
	clients  []lifeClient
	balancer balancer
	running  sync.WaitGroup

	kv pb.KVClient
	// changes counts the puts since the seed. versions has, for each group, that of the key which changes.
	changes  int
	versions [lifeGroups]atomic.Int64
}

type lifeClient struct {
	client *clientv3.Client
	lease  clientv3.LeaseID
	// version is the last that it has seen of its group's changing key.
	version atomic.Int64
	// gaveUp is set when clientv3 takes the lease for lost.
	gaveUp atomic.Bool
}

func groupPrefix(group int) string {
	space, _ := workload{}.everything()
	return fmt.Sprintf("%s%d/", space, group)
}

func (p *population) put(ctx context.Context, group, key int) error {
	_, err := p.kv.Put(ctx, &pb.PutRequest{Key: fmt.Append(nil, groupPrefix(group), key), Value: make([]byte, 100)})
	if err == nil && key == 0 {
		p.versions[group].Add(1)
	}
	return err
}

func (p *population) seed() {
	t := p.trial
	p.kv = pb.NewKVClient(t.dial(t.etcd.Addr, as(t.logins.root)))
	for i := range lifeGroups * keysOfGroup {
		rig.Must(t)(i, p.put(t.ctx, i%lifeGroups, i/lifeGroups))
	}
}

// changing returns work, with steady changes to the watched keys beside it.
func (p *population) changing(work func(context.Context) error) func(context.Context) error {
	change := func(ctx context.Context, wanted func() bool) error {
		for ; wanted(); p.changes++ {
			if err := p.put(ctx, p.changes%lifeGroups, 0); err != nil {
				return err
			}
			next := time.Now().Add(changeInterval)
			if err := until(ctx, sampleInterval, func() bool { return !wanted() || time.Now().After(next) }); err != nil {
				return err
			}
		}
		return nil
	}
	return func(ctx context.Context) error { return alongside(ctx, work, change) }
}

func (p *population) join(ctx context.Context) error {
	return inParallel(ctx, len(p.clients), livesStarting, func(ctx context.Context, i int) error {
		defer p.trial.advance(1)
		return p.start(ctx, i)
	})
}

func (p *population) start(ctx context.Context, i int) error {
	t, c := p.trial, &p.clients[i]
	client, err := clientv3.New(clientv3.Config{
		Context: t.ctx, Endpoints: []string{"https://" + t.addr}, TLS: t.tls, Username: userName(i % p.users), Password: password,
		DialTimeout: lifeLease, DialOptions: []grpc.DialOption{grpc.WithContextDialer(p.balancer.dial)}, Logger: zap.NewNop(),
	})
	if err != nil {
		return fmt.Errorf("logging in: %w", err)
	}
	c.client = client

	prefix := groupPrefix(i % lifeGroups)
	list, err := client.Get(ctx, prefix, clientv3.WithPrefix())
	if err != nil {
		return fmt.Errorf("listing: %w", err)
	}
	if len(list.Kvs) != keysOfGroup {
		return fmt.Errorf("a list has %d keys of %d", len(list.Kvs), keysOfGroup)
	}
	c.version.Store(list.Kvs[0].Version)
	watch := client.Watch(client.Ctx(), prefix, clientv3.WithPrefix(), clientv3.WithRev(list.Header.Revision+1))
	p.running.Go(func() {
		if err := c.follow(watch); client.Ctx().Err() == nil {
			t.condemn(fmt.Errorf("client %d: %w", i, err))
		}
	})
	return p.hold(ctx, c, lifeLease)
}

// hold gets a client a lease, and keeps that alive.
func (p *population) hold(ctx context.Context, c *lifeClient, ttl time.Duration) error {
	client := c.client
	lease, err := client.Grant(ctx, int64(ttl.Seconds()))
	if err != nil {
		return fmt.Errorf("getting a lease: %w", err)
	}
	c.lease = lease.ID
	renewals, err := client.KeepAlive(client.Ctx(), lease.ID)
	if err != nil {
		return fmt.Errorf("keeping a lease: %w", err)
	}
	<-renewals
	p.running.Go(func() {
		for range renewals {
			continue
		}
		c.gaveUp.Store(true)
	})
	return nil
}

// follow returns why a watch has ended, or what was wrong with an event.
func (c *lifeClient) follow(watch clientv3.WatchChan) error {
	for resp := range watch {
		if resp.Err() != nil {
			return resp.Err()
		}
		for _, e := range resp.Events {
			if due := c.version.Add(1); e.Kv.Version != due {
				return fmt.Errorf("got version %d of %q, where %d was due", e.Kv.Version, e.Kv.Key, due)
			}
		}
	}
	return errors.New("its watch has ended")
}

// comeBack waits until each client has seen a change that was made after it lost its server.
func (p *population) comeBack(ctx context.Context) error {
	for group := range lifeGroups {
		if err := p.put(ctx, group, 0); err != nil {
			return err
		}
	}
	return p.drain(ctx)
}

// drain waits until each client has seen the changes so far.
func (p *population) drain(ctx context.Context) error {
	var due [lifeGroups]int64
	for group := range due {
		due[group] = p.versions[group].Load()
	}
	for i := range p.clients {
		if err := until(ctx, sampleInterval, func() bool { return p.clients[i].version.Load() >= due[i%lifeGroups] }); err != nil {
			return err
		}
		p.trial.advance(1)
	}
	return nil
}

// leasesLost counts those that their holders have given up, or that etcd no longer has.
func (p *population) leasesLost() (lost int) {
	t := p.trial
	list, err := t.etcd.Client().Leases(metadata.AppendToOutgoingContext(t.ctx, "token", t.logins.root))
	rig.Must(t)(list, err)
	alive := map[clientv3.LeaseID]bool{}
	for _, lease := range list.Leases {
		alive[lease.ID] = true
	}
	for i := range p.clients {
		if c := &p.clients[i]; c.gaveUp.Load() || !alive[c.lease] {
			lost++
		}
	}
	return lost
}

func (p *population) close() {
	for i := range p.clients {
		if client := p.clients[i].client; client != nil {
			_ = client.Close() // It reports its own cancellation.
		}
	}
	p.running.Wait()
}
