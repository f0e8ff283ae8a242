package upstream

import (
	"context"
	"crypto/rand"
	"errors"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/recent"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// steerInterval is how often Run looks at what time alone has changed.
const steerInterval = 100 * time.Millisecond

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

// An Upstream does nothing until Run.
type Upstream struct {
	facts

	log *zap.Logger
	id  string

	// steerNow asks Run to decide again, and steered tells that it has.
	steerNow wake.Bell
	steered  wake.Signal
	syncNow  wake.Bell
	// probing is the goroutines of all connections.
	probing contain.Group
	// leaderCheck shares one question among the streams that open together.
	leaderCheck recent.Answer[error]
	roster      recent.Answer[Roster]

	origin  atomic.Pointer[Origin]
	members atomic.Pointer[[]*pb.Member]

	names nameChecks

	mu  sync.Mutex
	cfg Config
	// login is what new connections log in with.
	login *login
	// sessions are the logins of identities, of which the config bounds the number.
	sessions map[Identity]*session
	// stopped is set when Run ends. No call is taken after that.
	stopped bool

	// prefix is that of the keys which the proxy's own credential has to read.
	prefix string

	succession
	addressBook
	report

	// conns is every connection that is open, but for those of certified. Each has at most one pool.
	conns     []*conn
	pools     [classes]pool
	certified map[poolKey]*certifiedPool
	// lead is the connection by which the cluster is judged, and is in the pool of
	// the proxy's own calls. link is for its address, and may outlast it briefly.
	lead *conn
	link *Link
}

// New returns an Upstream with no endpoints.
func New(log *zap.Logger) *Upstream {
	u := &Upstream{log: log, id: rand.Text(), steerNow: wake.NewBell(), syncNow: wake.NewBell()}
	u.source = u
	u.certified = map[poolKey]*certifiedPool{}
	for k := range classes {
		u.pools[k].class = k
	}
	u.history, u.fault = new(history), errNotReached
	u.leader, u.loseLeader = context.WithCancel(context.Background())
	u.origin.Store(&Origin{})
	u.forgetToken()
	return u
}

// Configure moves to cfg. Calls in progress finish where they are.
func (u *Upstream) Configure(cfg Config) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if reflect.DeepEqual(u.cfg, cfg) {
		return
	}
	// The given endpoints may be long gone, so what was learned from them lasts as
	// long as they do. Other endpoints may mean another cluster.
	if !slices.Equal(u.cfg.Endpoints, cfg.Endpoints) || u.cfg.TokenKey != cfg.TokenKey {
		u.confirmed, u.addressBook = false, addressBook{}
		u.members.Store(nil)
	}
	u.cfg, u.addresses, u.sightings = cfg, nil, nil
	u.listAddresses()
	for c := range u.allConns() {
		c.retire()
	}
	u.unlink()
	u.forgetToken()
	u.troubleSince = time.Time{}
	for class := range u.pools {
		u.pools[class].emptySince = time.Time{}
	}
	u.steerNow.Ring()
}

// Confine says that the proxy's own credential need read only the keys under a prefix.
func (u *Upstream) Confine(prefix string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.prefix = prefix
}

func (u *Upstream) confinedTo() string {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.prefix
}

// Run keeps connections to healthy members until ctx ends.
func (u *Upstream) Run(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	var syncing contain.Group
	defer syncing.Wait()
	defer u.probing.Wait()
	defer cancel()
	defer u.steered.Broadcast()
	defer u.stop()
	syncing.Essential(ctx, u.syncMembers)
	syncing.Essential(ctx, u.pollAlarms)
	syncing.Essential(ctx, u.keepTokenGood)
	for ok := true; ok; ok = u.steerNow.Wait(ctx, steerInterval) {
		u.steer(ctx, time.Now())
		u.steered.Broadcast()
	}
}

func (u *Upstream) stop() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.stopped, u.fault = true, ErrStopped
	u.unlink()
	for c := range u.allConns() {
		c.giveUp(ErrStopped)
	}
	for class := range u.pools {
		u.pools[class].refuse(ErrUnreachable)
	}
	for _, p := range u.certified {
		p.refuse(ErrUnreachable)
	}
}

// ErrStopped is final: Run has ended.
var ErrStopped = errors.New("the proxy has let go of the cluster")

// Looped reports whether a request with these ViaKey values came from here.
func (u *Upstream) Looped(via []string) bool { return slices.Contains(via, u.id) }

// An Origin is the part of a response header that says who answered.
type Origin struct {
	Cluster, Member, Term uint64
}

// Origin describes the current member, at the highest term seen.
func (u *Upstream) Origin() Origin { return *u.origin.Load() }

// ObserveTerm takes note of a reply's raft term.
func (u *Upstream) ObserveTerm(cluster, term uint64) {
	for {
		old := u.origin.Load()
		if cluster != old.Cluster || term <= old.Term || u.origin.CompareAndSwap(old, &Origin{cluster, old.Member, term}) {
			return
		}
	}
}

// await returns once done holds. It tests that under the lock, after each of Run's
// decisions.
func (u *Upstream) await(ctx context.Context, done func() bool) error {
	return u.steered.Until(ctx, func() bool {
		u.mu.Lock()
		defer u.mu.Unlock()
		return done()
	})
}
