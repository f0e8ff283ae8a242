package tokens

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// probeKey is read by every probe, and never written.
	probeKey = "/_etcd/auth_token"
	// invalidToken is neither a simple token nor a JWT.
	invalidToken = "invalid"
	// futureToken is a simple token of a raft index that never comes.
	futureToken = "invalid.18446744073709551615"
	// holdTime is how long futureToken must go unanswered to count as held.
	holdTime = 500 * time.Millisecond

	// A hosted member's answer to a probe has these trailers.
	trailerID      = "caddy-etcd-member"
	trailerRank    = "caddy-etcd-rank"
	trailerRefused = "caddy-etcd-refused"
)

var errAuthOff = errors.New("auth is off")

// An answer is what a probe has found out about one member.
type answer struct {
	// id is 0 if the member does not say who it is.
	id   uint64
	name string
	rank Rank
	// same is whether its tokens are the prober's, and simple whether they are simple.
	same, simple bool
	// refused is whether it is a hosted member that serves no clients.
	refused bool
}

func isProbe(req any) bool {
	r, ok := req.(*pb.RangeRequest)
	return ok && r.CountOnly && len(r.RangeEnd) == 0 && string(r.Key) == probeKey
}

// probe compares a member's tokens with signer's. It needs no credential, and
// changes nothing. A member without a quorum gives no answer, and one with auth
// off gives errAuthOff.
func probe(ctx context.Context, conn grpc.ClientConnInterface, signer Signer) (answer, error) {
	kv := pb.NewKVClient(conn)
	var trailer metadata.MD
	// Only this read is linearizable. After it, the member knows whether auth is on.
	_, err := kv.Range(withToken(ctx, invalidToken), &pb.RangeRequest{Key: []byte(probeKey), CountOnly: true}, grpc.Trailer(&trailer))
	if err := expectInvalid(rpctypes.Error(err)); err != nil {
		return answer{}, err
	}
	a, err := introduction(trailer)
	if err != nil {
		return answer{}, err
	}
	if a.rank == external {
		// A member that does not say who it is still has a say.
		who, _ := upstream.Identify(ctx, conn)
		a.id = who.Member
	}
	if signer.simple() {
		a.simple, err = hasSimpleTokens(ctx, kv)
		a.same = a.simple
		return a, err
	}
	if a.same, err = acceptsSample(ctx, kv, signer); a.same || err != nil {
		return a, err
	}
	// The member differs, and must count as that even if it does not show how.
	a.simple, _ = hasSimpleTokens(ctx, kv)
	return a, nil
}

func introduction(trailer metadata.MD) (answer, error) {
	id, rank, refused := trailer.Get(trailerID), trailer.Get(trailerRank), trailer.Get(trailerRefused)
	if len(id) == 0 || len(rank) == 0 || len(refused) == 0 {
		return answer{rank: external}, nil
	}
	number, idErr := strconv.ParseUint(id[0], 16, 64)
	level, rankErr := strconv.Atoi(rank[0])
	return answer{id: number, rank: Rank(level), refused: refused[0] == "true"}, errors.Join(idErr, rankErr)
}

// acceptsSample reports whether the member verifies signer's JWTs. One that does
// goes on to complain that the sample names no user.
func acceptsSample(ctx context.Context, kv pb.KVClient, signer Signer) (bool, error) {
	token, err := signer.sample()
	if err != nil {
		return false, err
	}
	err = read(ctx, kv, token)
	if errors.Is(err, rpctypes.ErrUserEmpty) {
		return true, nil
	}
	return false, expectInvalid(err)
}

// hasSimpleTokens uses the one difference that etcd shows without a login. Before
// it looks a simple token up, it waits for the raft index in it, whereas a member
// with JWTs refuses that token at once. So that a slow member is not taken for one
// that waits, two later calls on the same connection have to overtake the first.
func hasSimpleTokens(ctx context.Context, kv pb.KVClient) (bool, error) {
	held, release := context.WithCancel(ctx)
	done := make(chan struct{})
	var outcome error
	contain.Go(func() {
		defer close(done)
		outcome = contain.Do(func() error { return read(held, kv, futureToken) })
	})
	defer func() { release(); <-done }()

	// Each round trip shows that the member is still answering.
	for range 2 {
		select {
		case <-done:
			// A member that waits also calls the token invalid, at the call's deadline.
			if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) < holdTime {
				return false, context.DeadlineExceeded
			}
			return false, expectInvalid(outcome)
		case <-time.After(holdTime / 2):
		}
		if err := expectInvalid(read(ctx, kv, invalidToken)); err != nil {
			return false, err
		}
	}
	select {
	case <-done:
		return false, errors.New("the member is too slow to tell what tokens it has")
	default:
		return true, nil
	}
}

func expectInvalid(err error) error {
	switch {
	case err == nil:
		return errAuthOff
	case errors.Is(err, rpctypes.ErrInvalidAuthToken):
		return nil
	}
	return fmt.Errorf("trying a token: %w", err)
}

func read(ctx context.Context, kv pb.KVClient, token string) error {
	_, err := kv.Range(withToken(ctx, token), &pb.RangeRequest{Key: []byte(probeKey), CountOnly: true, Serializable: true})
	return rpctypes.Error(err)
}

func withToken(ctx context.Context, token string) context.Context {
	return metadata.NewOutgoingContext(ctx, metadata.Pairs(
		rpctypes.TokenFieldNameGRPC, token, rpctypes.MetadataRequireLeaderKey, rpctypes.MetadataHasLeader,
	))
}
