package member

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// tendInterval is how often Run looks at the member.
	tendInterval  = time.Second
	updateTimeout = 5 * time.Second
)

// An Embedded is a member that founds its own cluster, and is the proxy's only way to it.
type Embedded struct {
	member *Member
	log    *zap.Logger
	// compaction is the one setting that a reload can change.
	compaction atomic.Int64
	closed     sync.Once
}

// StartEmbedded is Start for a cluster of one.
func StartEmbedded(ctx context.Context, dir *Dir, cfg Config, log *zap.Logger) (*Embedded, error) {
	m, err := Start(ctx, dir, cfg, Bootstrap{}, log)
	if err != nil {
		return nil, err
	}
	return &Embedded{member: m, log: log}, nil
}

// Endpoint is a socket that only this user can reach.
func (e *Embedded) Endpoint() upstream.Endpoint {
	return upstream.Endpoint{Network: "unix", Address: e.member.socket}
}

// CheckReload refuses a config that Configure could not put into effect.
func (e *Embedded) CheckReload(cfg Config) error {
	if e.member.Fault() != nil {
		return nil
	}
	return e.member.CheckReload(cfg)
}

// Configure must come before Run. It takes a config that CheckReload has let through.
func (e *Embedded) Configure(cfg Config) { e.compaction.Store(int64(cfg.Compaction)) }

// Run keeps the member in line with its config until ctx ends, or the member does.
func (e *Embedded) Run(ctx context.Context) {
	const attention = "the embedded member needs attention"
	logged := ""
	for wait := time.Duration(0); wake.Sleep(ctx, wait); wait = tendInterval {
		if fault := e.member.Fault(); fault != nil {
			e.Close()
			e.log.Error(attention, zap.Error(fmt.Errorf("it stays down until Caddy restarts: %w", fault)))
			return
		}
		e.member.Retain(cmp.Or(time.Duration(e.compaction.Load()), DefaultRetention))
		err := e.member.updatePeerURL(ctx)
		if err != nil && ctx.Err() == nil && err.Error() != logged {
			logged = err.Error()
			e.log.Error(attention, zap.Error(err))
		}
	}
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
func (e *Embedded) Close() { e.closed.Do(e.member.Close) }
