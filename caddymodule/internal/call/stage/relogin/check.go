package relogin

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/internal/recent"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// That a member takes a token does not prove its password unchanged. The member may lag. Or it may
// have caught up by a snapshot, and so have skipped the change that ends a user's simple tokens. So a
// token counts only within its era: a time in which no such change can have been missed.
//
// Where etcd tells the revision of its users, an era is the time of one revision. Before 3.7 it tells
// only root. An era then lasts while one member is seen to be current every maxGap, which is too short
// for falling thousands of entries behind and catching up, and that member must judge the token.
// A JWT holds the revision, so a gap does not matter to it.

const (
	maxGap = 250 * time.Millisecond
	// checkTimeout bounds a question that many logins may wait for.
	checkTimeout = 5 * time.Second
	// denialLife is how long etcd is not asked for the revision again after it has refused.
	denialLife = time.Minute
)

// Etcd is the member in use.
type Etcd interface {
	// Callers makes calls with the credential in their context, and Own with the proxy's.
	Callers() grpc.ClientConnInterface
	Own() grpc.ClientConnInterface
	AskAuth(context.Context) upstream.AuthMode
}

// An era has either a revision, or a member and a count of gaps. The zero era is none: auth is off, or
// etcd has not shown that it is on.
type era struct {
	cluster, revision uint64
	member, gaps      uint64
}

// includes reports whether a token that was made in an earlier era counts in this one.
func (e era) includes(t *token) bool {
	if t.signed {
		e.gaps, e.member = t.era.gaps, t.era.member
	}
	return e == t.era
}

// A history tells the eras apart. The zero value is ready.
type history struct {
	// latest runs ask once at a time, and the rest belongs to that.
	latest   recent.Answer[era]
	deniedAt time.Time
	// currentAt is when a member was last asked, and shown to be current.
	currentAt time.Time
	last      era
}

// since returns the era of some moment after t.
func (h *history) since(ctx context.Context, etcd Etcd, t time.Time) era {
	found, _ := h.latest.Since(ctx, t, func(ctx context.Context) era { return h.ask(ctx, etcd) }) // An error leaves none.
	return found
}

func (h *history) ask(ctx context.Context, etcd Etcd) era {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	if time.Since(h.deniedAt) > denialLife {
		status, err := pb.NewAuthClient(etcd.Own()).AuthStatus(ctx, &pb.AuthStatusRequest{})
		if status.GetEnabled() {
			return era{cluster: status.Header.GetClusterId(), revision: status.AuthRevision}
		}
		if !upstream.Is(err, rpctypes.ErrGRPCPermissionDenied) {
			return era{}
		}
		h.deniedAt = time.Now()
	}

	// Of the calls that wait for a member to be current, only this one tells every user which member it is.
	askedAt := time.Now()
	list, err := pb.NewClusterClient(etcd.Own()).MemberList(ctx, &pb.MemberListRequest{Linearizable: true})
	header := list.GetHeader()
	if err != nil || header.GetMemberId() == 0 || etcd.AskAuth(ctx) != upstream.AuthOn {
		return era{}
	}
	if header.MemberId != h.last.member || time.Since(h.currentAt) > maxGap {
		h.last = era{cluster: header.ClusterId, member: header.MemberId, gaps: h.last.gaps + 1}
	}
	h.currentAt = askedAt
	return h.last
}

// confirm returns the header for a reply if a token's password was right at some time after arrived,
// and otherwise nil. All logins that have arrived before a check is sent share it.
func (s Stage) confirm(ctx context.Context, t *token, arrived time.Time) *pb.ResponseHeader {
	if t.askedAt.After(arrived) {
		return t.header
	}
	header, _ := t.checks.Since(ctx, arrived, func(ctx context.Context) *pb.ResponseHeader { return s.check(ctx, t) }) // An error leaves it nil.
	return header
}

// check sends an empty transaction, for which etcd judges nothing but the token. It drops a token
// that has ended, and keeps one that etcd has not answered for, as a fleet may be about to need that.
func (s Stage) check(ctx context.Context, t *token) *pb.ResponseHeader {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	now := s.history.since(ctx, s.Etcd, time.Now())
	if now == (era{}) {
		return nil
	}
	resp, err := pb.NewKVClient(s.Etcd.Callers()).Txn(upstream.ByToken(t.text).On(ctx), &pb.TxnRequest{})
	if upstream.Denied(err) || !now.includes(t) {
		s.tokens.drop(t)
		return nil
	}
	if now.member != 0 && now.member != resp.GetHeader().GetMemberId() {
		return nil
	}
	return resp.GetHeader()
}
