package upstream

import (
	"context"
	"crypto/sha1"
	"encoding/binary"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

// An address that the operator did not name gets the password only after it has proved itself.
//
// The ID of a member that was added to a running cluster is a hash of the time, so no other etcd
// has it by accident. But the IDs of the founders, and the cluster's, are hashes of their peer URLs
// and the cluster token. Every cluster that is started with the same flags has them. So a founder
// must show more: the known put, or with auth on, that it takes a token which our cluster has issued.
//
// That proof is needed just when the member in use is lost and can issue no token. So the proxy
// keeps one that is good at the others, and visits them to see that it is: a member forgets a
// simple token when it restarts, or has not seen it used for a while.
const (
	visitInterval = 10 * time.Second
	// tokenRenewal is well within the five minutes that a JWT lasts by default.
	tokenRenewal = 2 * time.Minute
	// tokenWait bounds the wait for a verdict on a token. Another cluster would wait to reach the
	// raft index in a simple one.
	tokenWait = time.Second
	// maxFounders bounds the IDs of which every subset is hashed.
	maxFounders = 14

	defaultClusterToken = "etcd-cluster"
)

// noteMember keeps the IDs that are known by the first member list, which has every founder that is
// left.
func (b *addressBook) noteMember(id uint64) {
	if b.Members() == nil && len(b.earliest) < maxFounders && !slices.Contains(b.earliest, id) {
		b.earliest = append(b.earliest, id)
	}
}

// foundersAmong returns the IDs of which the cluster's is the hash, or nil if ids lacks any of them.
func foundersAmong(ids []uint64, cluster uint64) (founders []uint64) {
	ids = slices.Compact(slices.Sorted(slices.Values(ids)))
	var hashed []byte
	for subset := range 1 << len(ids) {
		founders, hashed = founders[:0], hashed[:0]
		for i, id := range ids {
			if subset>>i&1 == 1 {
				founders, hashed = append(founders, id), binary.BigEndian.AppendUint64(hashed, id)
			}
		}
		sum := sha1.Sum(hashed)
		if binary.BigEndian.Uint64(sum[:]) == cluster {
			return founders
		}
	}
	return nil
}

func (o Origin) foundedAlone() bool { return foundersAmong([]uint64{o.Member}, o.Cluster) != nil }

// foundedByDefault reports whether m has the ID of a founder under the default cluster token.
func foundedByDefault(m *pb.Member) bool {
	urls, err := types.NewURLs(m.PeerURLs)
	return err == nil && uint64(membership.NewMember(m.Name, urls, defaultClusterToken, nil).ID) == m.ID
}

// mayBeFounder is false of a member that is known to have been added later. It is also false if
// nothing is known either way and no member has served the proxy yet, since a proxy that starts
// from remembered members could never be shown more than their IDs. It takes the lock.
func (b *addressBook) mayBeFounder(who Origin) bool {
	b.mu.Lock()
	earliest, members := b.earliest, b.Members()
	b.mu.Unlock()
	founders := foundersAmong(append(slices.Clip(earliest), who.Member), who.Cluster)
	for _, m := range members {
		if foundedByDefault(m) {
			founders = append(founders, m.ID)
		}
	}
	if len(founders) > 0 {
		return slices.Contains(founders, who.Member)
	}
	// A founder was gone before the first list, so the hash cannot tell which the others are.
	return members != nil && slices.Contains(earliest, who.Member)
}

// proveLearned is compare for a learned address that has given the right IDs.
func (c *conn) proveLearned(ctx context.Context, who Origin, h *history) (evidence, error) {
	knownPut, anonymous := h.knownPut.Load(), c.readerWith(nil)
	err := c.readFirstKey(withoutLeader(ctx), anonymous, true)
	if Denied(err) {
		return c.proveWithAuth(ctx, who, h)
	} else if err != nil {
		return unproved, err
	}
	found, err := compare(ctx, anonymous, knownPut)
	// If ours has neither keys nor auth, nothing could tell another from it. But too many etcds
	// have the IDs of a lone founder.
	nothingToShow := knownPut == nil && !h.token.Load().issued() && !who.foundedAlone()
	if found == noEvidence && !nothingToShow && c.choice.book.mayBeFounder(who) {
		return unproved, err
	}
	return found, err
}

func (c *conn) proveWithAuth(ctx context.Context, who Origin, h *history) (evidence, error) {
	if c.own.user == "" {
		return unproved, nil
	}
	// Most other clusters fail this, and so never see the token.
	knownPut := h.knownPut.Load()
	reached, err := c.hasReached(ctx, knownPut)
	if err != nil || !reached {
		return unproved, err
	}
	if c.choice.book.mayBeFounder(who) {
		token, err := c.tokenThatItTakes(ctx, h)
		if token == nil {
			return unproved, err
		}
		if held := c.own.token.Load(); !held.issued() {
			c.own.token.CompareAndSwap(held, token)
		}
		return compare(ctx, c.readerWith(token), knownPut)
	}

	c.mu.with(func() { c.own.answeredBy(who.Member, !c.retired) })
	kv := pb.NewKVClient(c.own)
	err = c.readFirstKey(withoutLeader(ctx), kv, true)
	if Denied(err) {
		return unproved, nil
	} else if err != nil {
		return unproved, err
	}
	return compare(ctx, kv, knownPut)
}

// hasReached reports whether the member's cluster has come as far as a put, which may be nil. It
// needs no credential.
func (c *conn) hasReached(ctx context.Context, put *mvccpb.KeyValue) (bool, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	refusal, err := askEmptyWatch(ctx, c.client)
	if err != nil || refusal.GetHeader().GetRevision() >= put.GetModRevision() {
		return err == nil, err
	}
	// A member catches up before it refuses a linearizable read.
	err = c.readFirstKey(ctx, c.readerWith(nil), false)
	if err != nil && !Denied(err) {
		return false, err
	}
	refusal, err = askEmptyWatch(ctx, c.client)
	return refusal.GetHeader().GetRevision() >= put.GetModRevision(), err
}

// tokenThatItTakes returns nil if the member takes no token of h's cluster.
func (c *conn) tokenThatItTakes(ctx context.Context, h *history) (*token, error) {
	for range 2 {
		token := h.token.Load()
		if !token.issued() {
			break
		}
		brief, cancel := context.WithTimeout(withoutLeader(ctx), tokenWait)
		err := c.readFirstKey(brief, c.readerWith(token), true)
		cancel()
		if err == nil {
			return token, nil
		}
		refused := Denied(err) || status.Code(err) == codes.DeadlineExceeded && ctx.Err() == nil
		if !refused {
			return nil, err
		}
		if h.token.Load() == token && !c.choice.renewToken(ctx) {
			break
		}
	}
	return nil, nil
}

// readerWith makes the proxy's own reads with a token, which may be nil, and never logs in.
func (c *conn) readerWith(t *token) pb.KVClient {
	own := newOwnConn(c.client, new(login), c.address)
	own.token.Store(t)
	own.allowed.Store(true)
	return pb.NewKVClient(own)
}

func (c *conn) readFirstKey(ctx context.Context, kv pb.KVClient, serializable bool) error {
	first, _ := keyspace.Prefix(c.choice.confinedTo())
	_, err := kv.Range(ctx, &pb.RangeRequest{Key: first, CountOnly: true, Serializable: serializable})
	return err
}

// renewToken logs in at the member in use, and reports whether that has worked.
func (ch *choice) renewToken(ctx context.Context) bool {
	primary, rank := ch.currentPrimary()
	if rank != healthy || primary.own.replaceToken(ctx, primary.own.token.Load()) != nil {
		return false
	}
	ch.mu.with(primary.shareToken)
	return true
}

// shareToken keeps the token of a proved connection with its history. It needs the lock.
func (c *conn) shareToken() {
	if (c.choice.primary == c || c.choice.primary == nil) && !c.retired && c.own.user != "" && c.verify() == nil {
		c.choice.cluster.history.token.Store(c.own.currentToken())
	}
}

// keepTokenGood runs until ctx ends.
func (vs *visits) keepTokenGood(ctx context.Context) {
	for renewedAt := time.Now(); wake.Sleep(ctx, visitInterval); {
		founders := vs.choice.learnedFounders()
		if len(founders) > 0 && time.Since(renewedAt) >= tokenRenewal && vs.choice.renewToken(ctx) {
			renewedAt = time.Now()
		}
		var visiting contain.Group
		for _, way := range founders {
			visiting.Go(func() {
				v, _, err := vs.try(ctx, way, way.members[0], Identity{}, vs.choice.logins.own.Load())
				if err == nil {
					v.Close()
				}
			})
		}
		visiting.Wait()
	}
}

// learnedFounders returns the addresses at which a new connection would need the token. It takes the lock.
func (ch *choice) learnedFounders() (ways []expectation) {
	ch.mu.Lock()
	h := ch.cluster.history
	for _, a := range ch.book.addresses {
		if !a.named && len(a.members) > 0 && h.token.Load().issued() {
			ways = append(ways, a.expectation)
		}
	}
	ch.mu.Unlock()
	return slices.DeleteFunc(ways, func(way expectation) bool {
		return !ch.book.mayBeFounder(Origin{Cluster: h.cluster, Member: way.members[0]})
	})
}
