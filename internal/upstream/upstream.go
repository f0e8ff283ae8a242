package upstream

import (
	"context"
	"errors"
	"reflect"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// decisionInterval is how often Run looks at what time alone has changed.
const decisionInterval = 100 * time.Millisecond

// ErrStopped is final: Run has ended.
var ErrStopped = errors.New("the proxy has let go of the cluster")

// Config says how to reach the cluster.
type Config struct {
	// Endpoints is empty if the cluster is known by a discovery token. TokenKey then
	// tells one token from another, and the addresses come from Suggest.
	Endpoints []Endpoint
	TokenKey  string

	Username, Password string
	TLS                TLS
	// Resolvers are the DNS servers for the members' names, if not the system's.
	Resolvers []string
	// MemberSync is how often the member list is read; 0 is never.
	MemberSync time.Duration
}

// An Upstream composes the package's parts, and has their exported methods. It does nothing until Run.
type Upstream struct {
	*logins
	*addressBook
	*choice
	*readiness
	*facts
	*nameChecks
	*visits
	conns   *connections
	callers *callers
	own     grpc.ClientConnInterface

	mu      *stateLock
	log     *zap.Logger
	logs    *logQueue
	syncNow wake.Bell
}

// New returns an Upstream with no endpoints.
func New(log *zap.Logger) *Upstream {
	u := &Upstream{mu: &stateLock{changed: wake.NewBell()}, log: log, logs: new(logQueue), syncNow: wake.NewBell()}
	u.logins = &logins{log: log}
	u.addressBook = &addressBook{mu: u.mu, log: u.logs}
	u.conns = newConnections(u.mu, u.logs)
	u.own = u.conns.pool(poolKey{class: ownCalls})
	u.choice = newChoice(u.addressBook, u.conns, u.logins)
	u.readiness = newReadiness(u.choice)
	u.facts = &facts{source: u}
	u.nameChecks = &nameChecks{conns: u.conns, readiness: u.readiness, facts: u.facts, log: log}
	u.nameChecks.cfg.Store(new(Config))
	u.callers = &callers{conns: u.conns, logins: u.logins, names: u.nameChecks, short: u.conns.pool(poolKey{class: shortCalls})}
	u.visits = &visits{choice: u.choice, facts: u.facts, callers: u.callers, own: u.own}
	return u
}

// Configure moves to cfg. Calls in progress finish where they are.
func (u *Upstream) Configure(cfg Config) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if !reflect.DeepEqual(u.addressBook.cfg, cfg) {
		u.choice.configure(cfg)
		u.nameChecks.cfg.Store(&cfg)
		u.mu.changed.Ring()
	}
}

// Run keeps connections to healthy members until ctx ends.
func (u *Upstream) Run(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	var loops contain.Group
	defer u.logs.writeTo(u.log)
	defer loops.Wait()
	defer u.conns.probing.Wait()
	defer cancel()
	defer u.mu.decided.Broadcast()
	defer u.mu.with(func() {
		u.fault = ErrStopped
		u.unlink()
		u.conns.stop()
	})
	loops.Essential(ctx, u.syncMembers)
	loops.Essential(ctx, u.pollAlarms)
	loops.Essential(ctx, u.keepTokenGood)
	for ok := true; ok; ok = u.mu.changed.Wait(ctx, decisionInterval) {
		now := time.Now()
		u.mu.with(func() {
			needed := u.decide(now)
			u.updateReadiness(now)
			u.dialForNeeds(ctx, needed, now)
		})
		u.mu.decided.Broadcast()
		u.dropIdleLogins(now)
		u.logs.writeTo(u.log)
	}
}

// Callers makes calls with no credential but what their context carries: a token, or an
// Identity. A call ends with Unavailable if its connection is given up.
func (u *Upstream) Callers() grpc.ClientConnInterface { return u.callers }

// Own is Callers with the proxy's own credential. Its calls require a leader.
func (u *Upstream) Own() grpc.ClientConnInterface { return u.own }

// KV is clientv3's way of writing requests, on Own. It does not retry.
func (u *Upstream) KV() clientv3.KV {
	return clientv3.NewKVFromKVClient(pb.NewKVClient(u.Own()), nil)
}

// Renew keeps a lease of the proxy's own alive, and reports whether it still exists.
func (u *Upstream) Renew(ctx context.Context, lease int64) (alive bool, _ error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := pb.NewLeaseClient(u.Own()).LeaseKeepAlive(ctx)
	if err != nil {
		return false, err
	}
	_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: lease}) // Recv has the reason if this fails.
	resp, err := stream.Recv()
	return resp.GetTTL() > 0, err
}

// Resync has the member list read again soon, after a change to it.
func (u *Upstream) Resync() { u.syncNow.Ring() }

// syncMembers reads the member list until ctx ends. With MemberSync off the list is
// still read, for the status, but its URLs are not used.
func (u *Upstream) syncMembers(ctx context.Context) {
	for ctx.Err() == nil {
		link, err := u.Link(ctx)
		if err != nil {
			return
		}
		bound, unbind := link.Bind(ctx)
		u.syncNow.Wait(bound, u.readMembers(bound, link))
		unbind()
	}
}

// readMembers returns when to read the list again.
func (u *Upstream) readMembers(ctx context.Context, link *Link) (next time.Duration) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	list, err := pb.NewClusterClient(link.Own()).MemberList(ctx, &pb.MemberListRequest{})
	if err != nil {
		u.log.Debug("cannot read the member list", zap.Error(err))
		return probeInterval
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.link != link {
		return 0 // The list may be another cluster's by now.
	}
	return u.takeMembers(list.Members)
}
