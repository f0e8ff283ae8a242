// Package upstream is the proxy's connection to an etcd cluster. It keeps to
// one healthy member at a time, and follows the member list.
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
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// failoverWait is how long a call waits for a member before it is refused.
const failoverWait = 5 * time.Second

// ErrUnreachable is the status of a call that was never sent. Its text is the
// one after which clientv3 knows that retrying a write is safe.
var ErrUnreachable = status.Error(codes.Unavailable, "there is no connection available")

// Config says how to reach the cluster.
type Config struct {
	Endpoints          []Endpoint
	Username, Password string
	TLS                TLS
	// MemberSync is how often the member list is read; 0 is never.
	MemberSync time.Duration
}

// An Upstream does nothing until Run.
type Upstream struct {
	log *zap.Logger
	id  string

	// recheck asks Run for a probe now; changed tells of a new link or health.
	recheck wake.Bell
	changed wake.Signal

	resync  atomic.Bool
	wanted  atomic.Pointer[Config]
	applied atomic.Pointer[Config]
	link    atomic.Pointer[Link]
	origin  atomic.Pointer[Origin]
	members atomic.Pointer[[]*pb.Member]

	mu    sync.Mutex
	fault error
	// leader ends once the cluster has had no leader for leaderGrace.
	leader     context.Context
	loseLeader context.CancelFunc
}

// New returns an Upstream with no endpoints.
func New(log *zap.Logger) *Upstream {
	u := &Upstream{log: log, id: rand.Text(), recheck: wake.NewBell(), fault: errors.New("etcd has not been reached yet")}
	u.leader, u.loseLeader = context.WithCancel(context.Background())
	u.wanted.Store(&Config{})
	u.origin.Store(&Origin{})
	return u
}

// Configure moves to cfg. Calls in progress finish where they are.
func (u *Upstream) Configure(cfg Config) {
	if !reflect.DeepEqual(*u.wanted.Load(), cfg) {
		if old := u.wanted.Swap(&cfg); !slices.Equal(old.Endpoints, cfg.Endpoints) {
			u.members.Store(nil)
		}
		u.recheck.Ring()
	}
}

// Configured reports whether new calls use the latest config.
func (u *Upstream) Configured() bool { return u.applied.Load() == u.wanted.Load() }

// Recheck has the current member probed now.
func (u *Upstream) Recheck() { u.recheck.Ring() }

// Resync has the member list read again soon, after a change to it.
func (u *Upstream) Resync() {
	u.resync.Store(true)
	u.Recheck()
}

// Looped reports whether a request with these ViaKey values came from here.
func (u *Upstream) Looped(via []string) bool { return slices.Contains(via, u.id) }

// Fault says why the cluster does not answer, or is nil.
func (u *Upstream) Fault() error {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.fault
}

// Leader returns a context that ends when the cluster is found to have no
// leader. It has already ended if that is so now.
func (u *Upstream) Leader() context.Context {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.leader
}

// Members is the member list as it was last read. It must not be changed.
func (u *Upstream) Members() []*pb.Member {
	if members := u.members.Load(); members != nil {
		return *members
	}
	return nil
}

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

// A Link is one member's time as the current one.
type Link struct {
	member *member
	ctx    context.Context
	end    context.CancelFunc
}

// Context ends when the proxy moves to another member.
func (l *Link) Context() context.Context { return l.ctx }

// Endpoint is where the member is.
func (l *Link) Endpoint() Endpoint { return l.member.endpoint }

// Own makes calls with the proxy's own credential. They require a leader.
func (l *Link) Own() grpc.ClientConnInterface { return l.member.own }

// Callers makes calls with no credential but what their context carries.
func (l *Link) Callers() grpc.ClientConnInterface { return l.member.callers }

// Bind returns a context that ends with ctx or with the link.
func (l *Link) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(l.ctx, cancel)
	return ctx, func() { stop(); cancel() }
}

// Link waits for a member.
func (u *Upstream) Link(ctx context.Context) (link *Link, err error) {
	err = u.changed.Until(ctx, func() bool {
		link = u.link.Load()
		return link != nil && link.ctx.Err() == nil
	})
	return link, err
}

// Acquire returns a connection for a caller's request, which stays open until
// release. It waits out a failover, as a request not yet sent need not fail.
func (u *Upstream) Acquire(ctx context.Context) (conn grpc.ClientConnInterface, release func(), err error) {
	if link := u.link.Load(); link != nil && link.ready() {
		return link.member.callers, link.member.release, nil
	}
	wait, cancel := context.WithTimeoutCause(ctx, failoverWait, ErrUnreachable)
	defer cancel()
	for {
		link, err := u.Link(wait)
		if err != nil {
			return nil, nil, err
		}
		state := link.member.callers.GetState()
		if link.ready() {
			return link.member.callers, link.member.release, nil
		}
		if wait.Err() != nil {
			return nil, nil, context.Cause(wait)
		}
		u.Recheck()
		link.member.callers.Connect()
		bound, unbind := link.Bind(wait)
		link.member.callers.WaitForStateChange(bound, state)
		unbind()
	}
}

// ready acquires the member if it is connected.
func (l *Link) ready() bool {
	return l.member.callers.GetState() == connectivity.Ready && l.member.acquire()
}

// Callers makes unary calls on whichever member is current, with no credential
// but what their context carries.
func (u *Upstream) Callers() grpc.ClientConnInterface { return roaming{u: u} }

// Own is Callers with the proxy's own credential. Its calls end with the link,
// so that a frozen member does not hold them.
func (u *Upstream) Own() grpc.ClientConnInterface { return roaming{u: u, own: true} }

type roaming struct {
	u   *Upstream
	own bool
}

func (r roaming) Invoke(ctx context.Context, method string, req, resp any, opts ...grpc.CallOption) error {
	if r.own {
		link, err := r.u.Link(ctx)
		if err != nil {
			return err
		}
		ctx, unbind := link.Bind(ctx)
		defer unbind()
		return link.Own().Invoke(ctx, method, req, resp, opts...)
	}
	conn, release, err := r.u.Acquire(ctx)
	if err != nil {
		return err
	}
	defer release()
	return conn.Invoke(ctx, method, req, resp, opts...)
}

func (roaming) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return nil, errors.New("a stream belongs to one member; open it on a link")
}

// Version returns the current member's answer to GET /version, for a request
// that has passed the proxies in via.
func (u *Upstream) Version(ctx context.Context, via []string) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, failoverWait, ErrUnreachable)
	defer cancel()
	link, err := u.Link(ctx)
	if err != nil {
		return nil, err
	}
	return link.member.get(ctx, "/version", append(slices.Clip(via), u.id))
}
