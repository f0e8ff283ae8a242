package upstream

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// A connection has to prove itself before it carries a call.
//
// It first says, to a caller with no credential, which cluster and member it is.
// Those IDs usually tell clusters apart, but they do not show a restore. So the
// connection is also asked for a put that the mirror has seen. A different answer
// always disproves it. No answer, as when the put is compacted or the read is
// refused, proves nothing. That is enough at an address that the operator named;
// learned.go has what the others must show.

// A history is one cluster, from its start or from a restore.
type history struct {
	// cluster is 0 until a member has said who it is.
	cluster uint64
	// knownPut is a put that the history holds, or nil.
	knownPut atomic.Pointer[mvccpb.KeyValue]
	// token is the last that the cluster gave the proxy, or nil.
	token atomic.Pointer[token]
}

// An expectation is what the proxy knows of an endpoint before it dials.
type expectation struct {
	endpoint Endpoint
	// named is whether the operator gave it, as an endpoint or by a discovery token.
	named bool
	// members are the IDs that may answer there. If it is empty, any may.
	members []uint64
}

func (e expectation) allows(member uint64) bool {
	return len(e.members) == 0 || slices.Contains(e.members, member)
}

// trusts reports whether the proxy's credential may go on a connection.
func (e expectation) trusts(p proof, h *history) bool {
	if !e.named {
		return e.verify(p, h) == nil
	}
	// Some proxies do not say who is behind them before a login.
	return p.who.Cluster == 0 || p.who.Cluster == h.cluster && e.allows(p.who.Member)
}

// An evidence is what a member's answer about the known put showed.
type evidence uint8

const (
	noEvidence evidence = iota
	sameHistory
	otherHistory
	// unproved is for a learned address that has shown less than it must.
	unproved
)

// A proof is what a connection has shown of itself.
type proof struct {
	// asked is whether it has been asked who it is. who is zero if it did not say.
	asked bool
	who   Origin
	// evidence is about the history in compared, which is nil at first.
	compared *history
	evidence evidence
}

// errForeign marks a member of another cluster, or of another history.
var errForeign = errors.New("it is not the cluster that the proxy serves")

// errUncompared marks a member with the right IDs that has yet to answer for its history.
var errUncompared = errors.New("its history has not been compared yet")

// verify returns nil if a connection may carry the calls that are meant for h.
func (e expectation) verify(p proof, h *history) error {
	switch {
	case !p.asked, p.who.Cluster == 0 && (h.cluster != 0 || !e.named):
		return errors.New("it does not say which cluster it belongs to")
	case !e.allows(p.who.Member):
		return fmt.Errorf("member %x answers there, and is not the one listed", p.who.Member)
	case p.who.Cluster != h.cluster:
		return fmt.Errorf("%w: its ID is %x", errForeign, p.who.Cluster)
	case p.compared != h:
		return errUncompared
	case p.evidence == otherHistory:
		return fmt.Errorf("%w: its history is not the mirror's", errForeign)
	case p.evidence == unproved:
		return errors.New("another etcd could have its IDs, and its history proves nothing; if it is a member, add it to endpoints")
	}
	return nil
}

// identify asks who answers on a connection that has no credential.
func identify(ctx context.Context, anonymous grpc.ClientConnInterface) (Origin, error) {
	resp, err := pb.NewKVClient(anonymous).Range(ctx, cheapestRead())
	if !Denied(err) {
		return originOf(resp.GetHeader()), err
	}
	// With auth on, the only answer that has a header is the refusal of a watch.
	watching, cancel := context.WithCancel(ctx)
	defer cancel()
	refusal, err := askEmptyWatch(watching, anonymous)
	if Denied(err) || status.Code(err) == codes.Unimplemented {
		return Origin{}, nil
	}
	return originOf(refusal.GetHeader()), err
}

// cheapestRead is for when only the header or the refusal matters.
func cheapestRead() *pb.RangeRequest {
	return &pb.RangeRequest{Key: []byte(keyspace.Lowest), CountOnly: true, Serializable: true}
}

// askEmptyWatch asks for an empty range, so that no watch is made whatever the
// caller's rights.
func askEmptyWatch(ctx context.Context, conn grpc.ClientConnInterface) (*pb.WatchResponse, error) {
	stream, err := pb.NewWatchClient(conn).Watch(ctx)
	if err != nil {
		return nil, err
	}
	// Recv has the reason if this fails.
	_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{
		CreateRequest: &pb.WatchCreateRequest{Key: []byte("b"), RangeEnd: []byte("a")},
	}})
	return stream.Recv()
}

func originOf(h *pb.ResponseHeader) Origin {
	return Origin{h.GetClusterId(), h.GetMemberId(), h.GetRaftTerm()}
}

// compare looks for the known put in a member's history.
func compare(ctx context.Context, kv pb.KVClient, knownPut *mvccpb.KeyValue) (evidence, error) {
	if knownPut == nil {
		return noEvidence, nil
	}
	// A member that has come so far can answer by itself, even with no leader.
	read := &pb.RangeRequest{Key: knownPut.Key, Revision: knownPut.ModRevision, Serializable: true}
	resp, err := kv.Range(withoutLeader(ctx), read)
	if Is(err, rpctypes.ErrGRPCFutureRev) {
		read.Serializable = false
		resp, err = kv.Range(ctx, read)
	}
	if Is(err, rpctypes.ErrGRPCCompacted) {
		// The put is still there, unless the key has changed since.
		resp, err = kv.Range(withoutLeader(ctx), &pb.RangeRequest{Key: knownPut.Key, Serializable: true})
		if err == nil && (len(resp.Kvs) == 0 || resp.Kvs[0].ModRevision > knownPut.ModRevision) {
			return noEvidence, nil
		}
	}
	switch {
	case Denied(err):
		return noEvidence, nil
	case Is(err, rpctypes.ErrGRPCFutureRev):
		return otherHistory, nil
	case err != nil:
		return noEvidence, err
	case len(resp.Kvs) == 1 && proto.Equal(resp.Kvs[0], knownPut):
		return sameHistory, nil
	}
	return otherHistory, nil
}
