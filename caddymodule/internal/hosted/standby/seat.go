package standby

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"reflect"
	"slices"
	"strings"

	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member"
	"github.com/caddyetcd/caddy-etcd/discovery"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const dataIsGone = "this node is one of its token's first members, and its data is gone; serving as a proxy. " +
	"If the cluster has a quorum, promote the node with --replace and its own name. If not, recover from a voter or a snapshot"

// tokenDigest tells tokens apart without giving one away.
func (n *Node) tokenDigest() string {
	if n.Discovery.Token == "" {
		return ""
	}
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(n.Discovery.Token)))
}

// discover registers under the token, once.
//
// A registration outlives the disk of the node that made it, so it does not show that the node
// is new. But a cluster forms only under a full token. A data directory that has seen a slot
// free is therefore older than the cluster, and would hold the data of any member that had run.
// Only such a node founds the cluster. Any other waits for a quorum to say what its seat is.
func (n *Node) discover(ctx context.Context) error {
	state := &n.dir.State
	if n.Discovery.Token == "" || state.Discovered == n.tokenDigest() || n.dir.HasData() {
		return nil
	}
	self, err := n.Member.Registration(n.Discovery.Token)
	if err != nil {
		return err
	}

	// The token may never fill, and a reload may be what corrects it.
	ctx, cancel := context.WithCancel(ctx)
	var watching contain.Group
	defer watching.Wait()
	defer cancel()
	watching.Go(func() {
		defer cancel()
		_ = n.configured.Until(ctx, func() bool {
			wanted := n.wanted.Load()
			return wanted.Member != n.Member || !reflect.DeepEqual(wanted.Discovery, n.Discovery)
		})
	})
	members, err := n.Discovery.Await(ctx, &discovery.Registration{
		ID: self, Value: n.Member.Name + "=" + n.Member.PeerURL,
		Before: func() error {
			state.Awaited = n.tokenDigest()
			return n.dir.Save()
		},
	})
	if ctx.Err() != nil {
		return nil
	}
	// A cluster that answers has formed, whatever has become of the token. If it
	// keeps a seat for this node, checkSeat takes it.
	if err != nil && n.Upstream.Fault() != nil {
		return err
	}
	olderThanCluster := state.Awaited == n.tokenDigest()
	state.Awaited, state.Discovered, state.InitialCluster = "", n.tokenDigest(), ""
	registered := members[n.Member.Name].String() == n.Member.PeerURL
	n.log.Info("the cluster's first members are known", zap.Bool("among_them", registered))
	switch {
	case registered && olderThanCluster:
		state.InitialCluster = members.String()
	case registered:
		n.log.Warn(dataIsGone)
	}
	return n.dir.Save()
}

// host keeps the member running, if this node has one.
func (n *Node) host(ctx context.Context) error {
	if m := n.running.Load(); m != nil {
		fault := m.Fault()
		switch {
		case fault != nil:
			n.broken = errors.Is(fault, member.ErrFailed)
			n.stop()
		case n.promotion == nil && m.Outdated(n.wanted.Load().Member):
			n.log.Info("restarting the member with the config that was loaded as it started")
			n.stop()
		}
		return fault
	}
	state := &n.dir.State
	switch {
	case n.dir.HasData():
		return n.start(ctx, member.Bootstrap{})
	case state.InitialCluster == "" || state.Discovered != n.tokenDigest():
		return nil
	}
	_, unknown := n.Storage.Load(ctx, n.witnessKey())
	switch {
	case unknown != nil && !errors.Is(unknown, fs.ErrNotExist):
		return fmt.Errorf("asking Caddy's storage whether this member has run before: %w", unknown)
	case unknown == nil || n.seatIsSpent(ctx):
		n.log.Warn(dataIsGone)
		state.InitialCluster = ""
		return n.dir.Save()
	}
	n.founding.Store(true)
	return n.start(ctx, member.Bootstrap{Members: state.InitialCluster, Token: n.Discovery.Token})
}

// witnessKey is where the storage says that this node has run under its token.
func (n *Node) witnessKey() string {
	self, _ := n.Member.Registration(n.Discovery.Token)
	return fmt.Sprintf("etcd/seats/%s-%s.json", n.tokenDigest(), self)
}

// witness leaves word of a running member, for when its data is lost and no peer
// is up to say so.
func (n *Node) witness(ctx context.Context) error {
	if n.witnessed || n.underToken.Load() == nil || n.dir.State.Discovered != n.tokenDigest() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	if err := n.Storage.Store(ctx, n.witnessKey(), []byte(`{"format":1}`)); err != nil {
		return fmt.Errorf("noting the member in Caddy's storage: %w", err)
	}
	n.witnessed = true
	return nil
}

// seatIsSpent reports whether one of the first members knows that this node's has
// run before, or has been removed. To vote again without its log would break
// raft's promises, and two such nodes would form an empty cluster of their own.
// etcd's own check asks one member, and misses a removal.
func (n *Node) seatIsSpent(ctx context.Context) bool {
	self, _ := n.Member.Registration(n.Discovery.Token)
	for entry := range strings.SplitSeq(n.dir.State.InitialCluster, ",") {
		_, url, _ := strings.Cut(entry, "=")
		if url == n.Member.PeerURL {
			continue
		}
		// A member that does not answer may not have started yet.
		peers, _ := upstream.AskPeer(ctx, url, n.Member.PeerTLS)
		formed := slices.ContainsFunc(peers, func(p upstream.Peer) bool { return len(p.ClientURLs) > 0 })
		kept := slices.ContainsFunc(peers, func(p upstream.Peer) bool { return hex(p.ID) == self && len(p.ClientURLs) == 0 })
		if formed && !kept {
			return true
		}
	}
	return false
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
	if n.Discovery.Token != "" && state.Discovered == n.tokenDigest() {
		n.underToken.Store(new(n.Config))
	}
	state.InitialCluster = ""
	state.ClusterID, state.MemberID = m.IDs()
	n.log.Info("hosting a member", zap.String("name", n.Member.Name), zap.String("id", hex(state.MemberID)))
	return n.dir.Save()
}

func (n *Node) stop() {
	if m := n.running.Swap(nil); m != nil {
		m.Close()
	}
	n.underToken.Store(nil)
	n.lease, n.witnessed = 0, false
}

// checkSeat gives up a seat that has been taken away, and takes up one that the
// cluster has been keeping for this node since it formed.
func (n *Node) checkSeat(ctx context.Context, v *view) error {
	state := &n.dir.State
	if !n.dir.HasData() {
		// A member publishes its client URLs as soon as it has run.
		me := v.byPeerURL(n.Member.PeerURL)
		if me != nil && !me.IsLearner && me.Name == n.Member.Name && len(me.ClientURLs) == 0 && state.MemberID != me.ID {
			return n.start(ctx, v.joining(me, n.Member.Name))
		}
		return nil
	}
	switch me := v.byID(state.MemberID); {
	case state.MemberID == 0:
		return nil
	case state.ClusterID != v.cluster:
		// It goes on running: its own cluster may need it for a quorum.
		return fmt.Errorf("data_dir holds a member of cluster %x, and the proxy serves cluster %x; stop Caddy and move the directory away", state.ClusterID, v.cluster)
	case me == nil:
		return n.retire()
	case !slices.Contains(me.PeerURLs, n.Member.PeerURL):
		return fmt.Errorf("peer_url is %s, and the cluster has %s for this member; change one, with etcdctl member update", n.Member.PeerURL, me.PeerURLs)
	}
	return nil
}

// retire makes a proxy of a node whose member has been removed.
func (n *Node) retire() error {
	n.stop()
	n.dir.State.Discovered = n.tokenDigest()
	if err := n.dir.Save(); err != nil {
		return err
	}
	aside, err := n.dir.SetAside()
	if err == nil {
		n.log.Warn("this node's member was removed from the cluster; serving as a proxy", zap.String("old_data", aside))
	}
	return err
}
