// Package standby lets a proxy host a voting member: as one of a new cluster's
// first, or later, in a dead voter's seat.
//
// A node keeps almost nothing about where it is. Each step reads the member list
// and the plan from etcd, and does the one thing that is missing. That is what
// makes every step safe to interrupt.
package standby

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member"
	"github.com/caddyetcd/caddy-etcd/discovery"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	idleInterval = time.Second
	busyInterval = 200 * time.Millisecond
	// stepTimeout bounds each call to etcd.
	stepTimeout = 5 * time.Second
)

// Config describes a node.
type Config struct {
	Member member.Config
	// ReplaceAfter is how long a voter must be down to be replaced unasked. 0 is
	// never.
	ReplaceAfter time.Duration
	// Discovery has no token if the cluster was formed elsewhere.
	Discovery discovery.Client
	Upstream  *upstream.Upstream
	// Storage is apart from the data directory, and so can tell that it was lost.
	Storage Storage
}

// Storage is small values that outlive the process. Load returns fs.ErrNotExist
// for a key that has none.
type Storage interface {
	Load(ctx context.Context, key string) ([]byte, error)
	Store(ctx context.Context, key string, value []byte) error
}

// A Node is a proxy that may host a member.
type Node struct {
	dir      *member.Dir
	log      *zap.Logger
	wanted   atomic.Pointer[Config]
	running  atomic.Pointer[member.Member]
	requests chan request
	// founding is true from the first start of one of a cluster's first members
	// until the node has tried to mark it as hosted.
	founding atomic.Bool
	// underToken is the config of a running member that belongs to its token.
	underToken atomic.Pointer[Config]
	// configured tells of a new wanted, and stopped is closed when Run returns.
	configured wake.Signal
	stopped    chan struct{}

	// The rest belongs to Run.
	Config
	// broken is whether the member has failed, and may hold its files and ports.
	broken bool
	// witnessed is whether the storage has been told that the member has run.
	witnessed bool
	// lease keeps this member's presence key.
	lease int64
	// promotion is this node's own change of membership, if one is under way.
	promotion  *promotion
	watchdog   watchdog
	succession succession
	logged     string
}

// New returns a Node that does nothing until Run.
func New(dir *member.Dir, log *zap.Logger) *Node {
	return &Node{dir: dir, log: log, requests: make(chan request), stopped: make(chan struct{})}
}

// CheckReload refuses a member's config that Configure could not put into effect.
func (n *Node) CheckReload(wanted member.Config) error {
	m := n.running.Load()
	if m == nil {
		return nil
	}
	return m.CheckReload(wanted)
}

// Configure must come before Run. It takes a config that CheckReload has let through.
func (n *Node) Configure(cfg Config) {
	n.wanted.Store(&cfg)
	n.configured.Broadcast()
}

// Role is "proxy", "learner" or "voter".
func (n *Node) Role() string {
	m := n.running.Load()
	if m == nil || m.Fault() != nil {
		return "proxy"
	}
	hosted, _ := m.IDs()
	switch served := n.wanted.Load().Upstream.Origin().Cluster; {
	case served != 0 && served != hosted:
		return "proxy"
	case m.Votes():
		return "voter"
	}
	return "learner"
}

// Fault keeps a new cluster's node from being ready before its member is marked as
// hosted. Nobody would replace it if it died then.
func (n *Node) Fault() error {
	if n.founding.Load() {
		return errors.New("this node's member is taking its seat")
	}
	return nil
}

// PeerURL is that of the running member, if it is of the token's cluster, or "".
func (n *Node) PeerURL(token string) string {
	if cfg := n.underToken.Load(); cfg != nil && cfg.Discovery.Token == token {
		return cfg.Member.PeerURL
	}
	return ""
}

// Run does the node's work until ctx ends, and then stops its member.
func (n *Node) Run(ctx context.Context) {
	defer n.stop()
	defer close(n.stopped)
	for wait := time.Duration(0); ; {
		var asked *request
		select {
		case <-ctx.Done():
			return
		case r := <-n.requests:
			asked = &r
		case <-time.After(wait):
		}
		// The names and addresses of a member are those that it started with.
		hosted := n.Member
		if n.Config = *n.wanted.Load(); n.running.Load() != nil || n.promotion != nil {
			n.Member = hosted
		}
		n.report(ctx, n.step(ctx, asked))
		// Until a new member is marked as hosted, nobody would replace it.
		if wait = idleInterval; n.promotion != nil || n.running.Load() != nil && n.lease == 0 {
			wait = busyInterval
		}
	}
}

func (n *Node) report(ctx context.Context, err error) {
	if err == nil {
		n.logged = ""
	} else if ctx.Err() == nil && err.Error() != n.logged {
		n.logged = err.Error()
		n.log.Warn("standby cannot go on yet", zap.Error(err))
	}
}

func (n *Node) step(ctx context.Context, asked *request) error {
	local := errors.Join(n.discover(ctx), n.host(ctx), n.witness(ctx))
	v, err := n.look(ctx)
	if err != nil {
		// Without a quorum nothing is known, and nothing is done.
		n.watchdog.startOver()
		n.retainAsConfigured()
		if asked != nil {
			asked.done <- asked.unanswered(err)
		}
		if n.Upstream.Fault() != nil {
			return local
		}
		return errors.Join(local, err)
	}
	local = errors.Join(local, n.checkSeat(ctx, v))
	if asked != nil {
		n.take(ctx, v, *asked)
	}
	local = errors.Join(local, n.announce(ctx, v))
	n.founding.Store(false)
	return errors.Join(local, n.advance(ctx, v), n.keepHistory(ctx, v))
}
