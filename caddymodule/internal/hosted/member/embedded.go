package member

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member/tokens"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// tendInterval is how often Run looks at the member.
	tendInterval  = time.Second
	updateTimeout = 5 * time.Second
)

// An Embedded is a member that founds its own cluster, and is the proxy's only way
// to it. So if its tokens are refused it is not stopped, and gives the reason in
// answer to every call.
type Embedded struct {
	dir      *Dir
	log      *zap.Logger
	guard    *tokens.Guard
	endpoint upstream.Endpoint
	wanted   atomic.Pointer[Config]
	// tempDir is the first member's, so that the endpoint stays the same.
	tempDir string

	// running is nil while the member is down. Only Run and Close change it.
	running atomic.Pointer[Member]
}

// StartEmbedded is Start for a cluster of one. The member needs Run to take logins.
func StartEmbedded(ctx context.Context, dir *Dir, cfg Config, log *zap.Logger) (*Embedded, error) {
	m, err := Start(ctx, dir, cfg, Bootstrap{}, log)
	if err != nil {
		return nil, err
	}
	e := &Embedded{dir: dir, log: log, guard: tokens.NewGuard(tokens.Embedded, log), endpoint: m.Endpoint(), tempDir: m.tempDir}
	e.running.Store(m)
	e.wanted.Store(&cfg)
	e.guard.Watch(m.Gate())
	return e, nil
}

// Endpoint stays the same when the member restarts.
func (e *Embedded) Endpoint() upstream.Endpoint { return e.endpoint }

// CheckReload refuses a config that Configure could not put into effect.
func (e *Embedded) CheckReload(cfg Config) error {
	m := e.running.Load()
	if m == nil || e.guard.Curable(cfg.AuthToken) {
		return nil
	}
	return m.CheckReload(cfg)
}

// Configure takes a config that CheckReload has let through. Run puts it into effect.
func (e *Embedded) Configure(cfg Config, reach tokens.Reach) {
	e.wanted.Store(&cfg)
	e.guard.Configure(reach)
}

// Run keeps the member in line with its config until ctx ends, or the member does.
func (e *Embedded) Run(ctx context.Context) { contain.Together(ctx, e.guard.Run, e.keepTending) }

func (e *Embedded) keepTending(ctx context.Context) {
	logged := ""
	for wait := time.Duration(0); wake.Sleep(ctx, wait); wait = tendInterval {
		err := e.tend(ctx, *e.wanted.Load())
		if err != nil && ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			e.log.Error("the embedded member needs attention", zap.Error(err))
		}
		if errors.Is(err, ErrFailed) || errors.Is(err, errStopped) {
			return
		}
	}
}

func (e *Embedded) tend(ctx context.Context, cfg Config) error {
	m := e.running.Load()
	switch {
	case m == nil:
	case m.Fault() != nil:
		e.Close()
		return fmt.Errorf("it stays down until Caddy restarts: %w", m.Fault())
	case e.guard.Curable(cfg.AuthToken):
		e.log.Info("restarting the member with its new auth_token")
		e.Close()
	case m.Outdated(cfg):
		e.log.Info("restarting the member with the config that was loaded as it started")
		e.Close()
	default:
		m.Retain(cmp.Or(cfg.Compaction, DefaultRetention))
		return m.updatePeerURL(ctx)
	}
	m, err := start(ctx, e.dir, cfg, Bootstrap{}, e.tempDir, e.log)
	if err != nil {
		return err
	}
	e.running.Store(m)
	e.guard.Watch(m.Gate())
	return nil
}

// updatePeerURL gives a cluster of one its member's peer URL. etcd keeps the URL of the first
// start or of a restore, and a member that joined would look for this one there.
func (m *Member) updatePeerURL(ctx context.Context) error {
	server := m.etcd.Server
	members := server.Cluster().Members()
	alone := len(members) == 1 && server.Leader() == server.MemberID()
	if m.config.PeerURL == "" || !alone || slices.Contains(members[0].PeerURLs, m.config.PeerURL) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, updateTimeout)
	defer cancel()
	self := membership.Member{ID: server.MemberID(), RaftAttributes: membership.RaftAttributes{PeerURLs: []string{m.config.PeerURL}}}
	_, err := server.UpdateMember(server.AuthStore().WithRoot(ctx), self)
	if err != nil {
		return fmt.Errorf("putting its peer_url into the member list: %w", err)
	}
	return nil
}

// Close stops the member. Only Run may call it while that runs.
func (e *Embedded) Close() {
	m := e.running.Swap(nil)
	if m != nil {
		m.Close()
	}
}
