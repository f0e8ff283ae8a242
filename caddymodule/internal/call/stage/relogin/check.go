package relogin

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// checkTimeout bounds a question that many logins may wait for.
const checkTimeout = 5 * time.Second

// Etcd is the member in use.
type Etcd interface {
	// Callers makes calls with the credential in their context, and Own with the proxy's.
	Callers() grpc.ClientConnInterface
	Own() grpc.ClientConnInterface
	AskAuth(context.Context) upstream.AuthMode
	Origin() upstream.Origin
}

// confirm reports whether a token's password was right at some time after arrived. All logins that
// have arrived before a check is sent share it. A token that fails one is dropped.
func (s Stage) confirm(ctx context.Context, t *token, arrived time.Time) bool {
	select {
	case t.checking <- struct{}{}:
		defer func() { <-t.checking }()
	case <-ctx.Done():
		return false
	}
	if t.goodAt.After(arrived) {
		return true
	}
	sentAt := time.Now()
	if t.refused || !s.check(t, sentAt) {
		t.refused = true
		s.tokens.drop(t)
		return false
	}
	t.goodAt = sentAt
	return true
}

func (s Stage) check(t *token, sentAt time.Time) bool {
	ctx, cancel := context.WithTimeout(context.Background(), checkTimeout)
	defer cancel()
	err := s.readAs(ctx, t)
	if mayRead(err) {
		// With auth off, any token may. The second read is for auth that has just come on.
		if s.Etcd.AskAuth(ctx) != upstream.AuthOn {
			return false
		}
		err = s.readAs(ctx, t)
	}
	// etcd judges rights only once it has taken the token.
	if !mayRead(err) && !upstream.Is(err, rpctypes.ErrGRPCPermissionDenied) {
		return false
	}
	return t.signed || s.history.extend(ctx, s.Etcd, sentAt) == t.era
}

// readAs makes a read that finds nothing. It is linearizable, as a follower that lags would take a
// token that has ended.
func (s Stage) readAs(ctx context.Context, t *token) error {
	key, end := keyspace.Prefix("")
	ctx = clientv3.WithRequireLeader(upstream.ByToken(t.text).On(ctx))
	_, err := pb.NewKVClient(s.Etcd.Callers()).Range(ctx, &pb.RangeRequest{Key: key, RangeEnd: end, Revision: upstream.ImpossibleRevision})
	return err
}

func mayRead(err error) bool { return err == nil || upstream.Is(err, rpctypes.ErrGRPCFutureRev) }

// A member ends a user's simple tokens as it applies the change of password. If it falls thousands
// of entries behind, it is sent a snapshot, skips that change, and keeps the tokens. So a simple token
// counts only within its era: a time in which no such change can have been skipped.
//
// An era goes on while one member is seen to be current every maxGap, which is too short for falling
// that far behind and catching up. After a longer gap, or at another member, it goes on if etcd's
// users are still at the revision of its start. Before 3.7, etcd tells that only to root.

const (
	maxGap = 250 * time.Millisecond
	// denialLife is how long etcd is not asked for the revision again after it has refused.
	denialLife = time.Minute
)

// A history numbers the eras, from 1. The zero value is ready.
type history struct {
	// mu is held while etcd is asked, and guards the rest.
	mu  sync.Mutex
	era uint64
	// revision is that of etcd's users at the era's start, or 0 if that is not known.
	revision uint64
	deniedAt time.Time
	// member had skipped nothing of the era at currentAt.
	cluster, member uint64
	currentAt       time.Time
}

// current returns the era of a login that is about to be sent.
func (h *history) current(ctx context.Context, etcd Etcd) uint64 {
	return h.extend(ctx, etcd, time.Time{})
}

// extend returns the era, for a caller whose linearizable read of sentAt has just been answered.
func (h *history) extend(ctx context.Context, etcd Etcd, sentAt time.Time) uint64 {
	answeredAt, at := time.Now(), etcd.Origin()
	h.mu.Lock()
	defer h.mu.Unlock()
	if at.Member != h.member || answeredAt.Sub(h.currentAt) > maxGap {
		sentAt = time.Now()
		revision := h.askRevisionLocked(ctx, etcd)
		if revision == 0 || revision != h.revision || at.Cluster != h.cluster {
			h.era++
		}
		h.revision, h.cluster, h.member = revision, at.Cluster, at.Member
	}
	if sentAt.After(h.currentAt) {
		h.currentAt = sentAt
	}
	return h.era
}

func (h *history) askRevisionLocked(ctx context.Context, etcd Etcd) uint64 {
	if time.Since(h.deniedAt) < denialLife {
		return 0
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	status, err := pb.NewAuthClient(etcd.Own()).AuthStatus(ctx, &pb.AuthStatusRequest{})
	if upstream.Is(err, rpctypes.ErrGRPCPermissionDenied) {
		h.deniedAt = time.Now()
	}
	return status.GetAuthRevision()
}
