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
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/discovery"
	"github.com/caddyetcd/caddy-etcd/internal/member"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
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
}

// A Node is a proxy that may host a member.
type Node struct {
	dir      *member.Dir
	log      *zap.Logger
	wanted   atomic.Pointer[Config]
	running  atomic.Pointer[member.Member]
	requests chan request

	// The rest belongs to Run.
	Config
	// broken is whether the member has failed, and may hold its files and ports.
	broken bool
	// lease keeps this member's presence key.
	lease int64
	// promotion is this node's own change of membership, if one is under way.
	promotion *promotion
	watchdog  watchdog
	logged    string
}

// New returns a Node that does nothing until Run.
func New(dir *member.Dir, log *zap.Logger) *Node {
	return &Node{dir: dir, log: log, requests: make(chan request)}
}

// Configure must come before Run. It never restarts a member.
func (n *Node) Configure(cfg Config) { n.wanted.Store(&cfg) }

// Role is "proxy", "learner" or "voter".
func (n *Node) Role() string {
	switch m := n.running.Load(); {
	case m == nil:
		return "proxy"
	case m.Votes():
		return "voter"
	}
	return "learner"
}

// Run does the node's work until ctx ends, and then stops its member.
func (n *Node) Run(ctx context.Context) {
	defer n.stop()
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
		if wait = idleInterval; n.promotion != nil {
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
	local := errors.Join(n.discover(ctx), n.host(ctx))
	v, err := n.look(ctx)
	if err != nil {
		// Without a quorum nothing is known, and nothing is done.
		n.watchdog = watchdog{}
		if asked != nil {
			asked.done <- refusal("the cluster has no quorum, or does not answer: %v", err)
		}
		if n.Upstream.Fault() != nil {
			return local
		}
		return errors.Join(local, err)
	}
	if err := n.checkSeat(ctx, v); err != nil {
		local = errors.Join(local, err)
	}
	if asked != nil {
		n.take(ctx, v, *asked)
		return local
	}
	return errors.Join(local, n.announce(ctx, v), n.advance(ctx, v))
}

// discover registers under the token, once in the life of the data directory.
func (n *Node) discover(ctx context.Context) error {
	state := &n.dir.State
	if n.Discovery.Token == "" || state.Discovered || n.dir.HasData() {
		return nil
	}
	self, err := n.Member.Registration(n.Discovery.Token)
	if err != nil {
		return err
	}
	members, err := n.Discovery.Await(ctx, &discovery.Registration{ID: self, Value: n.Member.Name + "=" + n.Member.PeerURL})
	if err != nil && n.Upstream.Fault() != nil {
		return err
	}
	// A cluster that answers has formed, whatever has become of the token.
	if state.Discovered = true; members[n.Member.Name].String() == n.Member.PeerURL {
		state.InitialCluster = members.String()
	}
	n.log.Info("the cluster's first members are known", zap.Bool("among_them", state.InitialCluster != ""))
	return n.dir.Save()
}

// host keeps the member running, if this node has one.
func (n *Node) host(ctx context.Context) error {
	if m := n.running.Load(); m != nil {
		fault := m.Fault()
		if fault != nil {
			n.broken = errors.Is(fault, member.ErrFailed)
			n.stop()
		}
		return fault
	}
	state := &n.dir.State
	switch {
	case n.dir.HasData():
		return n.start(ctx, member.Bootstrap{})
	case state.InitialCluster == "":
		return nil
	}
	err := n.start(ctx, member.Bootstrap{Members: state.InitialCluster, Token: n.Discovery.Token})
	if err != nil && strings.Contains(err.Error(), "has already been bootstrapped") {
		// Its data is lost. To vote under its old ID would break raft's promises.
		state.InitialCluster = ""
		return errors.Join(fmt.Errorf("serving as a proxy, as this member's data is gone: %w", err), n.dir.Save())
	}
	return err
}

func (n *Node) start(ctx context.Context, how member.Bootstrap) error {
	if n.broken {
		return errors.New("the member has failed, and does not start again before Caddy does")
	}
	m, err := member.Start(ctx, n.dir, n.Member, how, n.log.Named("member"))
	if err != nil {
		n.broken = errors.Is(err, member.ErrFailed)
		return err
	}
	n.running.Store(m)
	state := &n.dir.State
	state.Discovered, state.InitialCluster = true, ""
	state.ClusterID, state.MemberID = m.IDs()
	n.log.Info("hosting a member", zap.String("name", n.Member.Name), zap.String("id", hex(state.MemberID)))
	return n.dir.Save()
}

func (n *Node) stop() {
	if m := n.running.Swap(nil); m != nil {
		m.Close()
	}
}

// checkSeat gives up a seat that has been taken away, and takes up one that the
// cluster has been keeping for this node since it formed.
func (n *Node) checkSeat(ctx context.Context, v *view) error {
	state := &n.dir.State
	if n.dir.HasData() && state.ClusterID == v.cluster && v.byID(state.MemberID) == nil {
		n.stop()
		aside, err := n.dir.SetAside()
		if err == nil {
			n.log.Warn("this node's member was removed from the cluster; serving as a proxy", zap.String("old_data", aside))
		}
		return err
	}
	if me := v.byPeerURL(n.Member.PeerURL); me != nil && !me.IsLearner && me.Name == n.Member.Name &&
		len(me.ClientURLs) == 0 && !n.dir.HasData() && state.MemberID != me.ID {
		return n.start(ctx, v.joining(me, n.Member.Name))
	}
	return nil
}
