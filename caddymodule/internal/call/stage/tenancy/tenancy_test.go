package tenancy

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/leaseid"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

var blue, green = leaseid.SpaceOf("/blue/"), leaseid.SpaceOf("/green/")

// An etcd has leases, each with one key.
type etcd struct {
	leases map[int64]string
	// taken is how many grants find their ID in use, and denies whether the list is for the proxy alone.
	taken  int
	denies bool
	// partial is whether the mirror lacks some keys.
	partial bool
	lookups atomic.Int64
}

func (e *etcd) answer(_ context.Context, req proto.Message) (proto.Message, error) {
	switch req := req.(type) {
	case *pb.LeaseGrantRequest:
		if e.taken > 0 {
			e.taken--
			return nil, rpctypes.ErrGRPCLeaseExist
		}
		e.leases[req.ID] = "/blue/new"
		return &pb.LeaseGrantResponse{ID: req.ID}, nil
	case *pb.LeaseTimeToLiveRequest:
		e.lookups.Add(1)
		if key, exists := e.leases[req.ID]; exists {
			return &pb.LeaseTimeToLiveResponse{ID: req.ID, TTL: 5, Keys: [][]byte{[]byte(key)}}, nil
		}
		return &pb.LeaseTimeToLiveResponse{ID: req.ID, TTL: -1}, nil
	case *pb.LeaseLeasesRequest:
		list := new(pb.LeaseLeasesResponse)
		for id := range e.leases {
			list.Leases = append(list.Leases, &pb.LeaseStatus{ID: id})
		}
		return list, nil
	}
	for t := range call.Touches(req) {
		if t.Lease != nil && e.leases[*t.Lease] == "" {
			return nil, rpctypes.ErrGRPCLeaseNotFound
		}
	}
	return nil, nil
}

func (e *etcd) asBlue(rights error) grpc.ClientConnInterface {
	direct := pb.NewLeaseClient(new(calltest.Bench).Conn(calltest.Etcd(e.answer)))
	last := func(ctx context.Context, c *call.Call) (*call.Reply, error) {
		if e.denies {
			return nil, rpctypes.ErrGRPCPermissionDenied
		}
		return calltest.Etcd(e.answer)(ctx, c)
	}
	return (&calltest.Bench{Namespace: "/blue/"}).Conn(last, &Stage{
		AsCaller: direct, AsProxy: direct,
		Try: func(context.Context, upstream.Credential, []byte, []byte) error { return rights },
		LeasesOutside: func(_ context.Context, ns keyspace.Namespace) (map[int64]bool, error) {
			if e.partial {
				return nil, mirror.ErrNoAnswer
			}
			found := map[int64]bool{}
			for id, key := range e.leases {
				found[id] = !ns.Holds([]byte(key))
			}
			return found, nil
		},
	})
}

func TestAGrantGetsAFreeIDOfItsNamespace(t *testing.T) {
	client := pb.NewLeaseClient((&etcd{taken: 2, leases: map[int64]string{}}).asBlue(nil))
	resp, err := client.LeaseGrant(t.Context(), &pb.LeaseGrantRequest{})
	require.NoError(t, err)
	require.True(t, green.Foreign(resp.ID))
	require.False(t, blue.Foreign(resp.ID))

	resp, err = client.LeaseGrant(t.Context(), &pb.LeaseGrantRequest{ID: 7})
	require.NoError(t, err)
	require.EqualValues(t, 7, resp.ID)
	_, err = client.LeaseGrant(t.Context(), &pb.LeaseGrantRequest{ID: green.Next()})
	require.ErrorIs(t, err, rpctypes.ErrGRPCLeaseExist)
}

func TestALockWithoutALeaseGetsOneOfItsNamespace(t *testing.T) {
	e := &etcd{leases: map[int64]string{}}
	_, err := v3lockpb.NewLockClient(e.asBlue(nil)).Lock(t.Context(), &v3lockpb.LockRequest{})
	require.NoError(t, err)
	require.Len(t, e.leases, 1)
	for id := range e.leases {
		require.True(t, green.Foreign(id))
	}
}

func TestAForeignLeaseDoesNotExist(t *testing.T) {
	own, foreign := blue.Next(), green.Next()
	conn := (&etcd{leases: map[int64]string{own: "/blue/k", foreign: "/green/k", 7: "/green/old"}}).asBlue(nil)
	client := pb.NewLeaseClient(conn)

	for id, want := range map[int64]error{own: nil, foreign: rpctypes.ErrGRPCLeaseNotFound} {
		_, err := pb.NewKVClient(conn).Put(t.Context(), &pb.PutRequest{Lease: id})
		require.ErrorIs(t, err, want)
		_, err = v3lockpb.NewLockClient(conn).Lock(t.Context(), &v3lockpb.LockRequest{Lease: id})
		require.ErrorIs(t, err, want)
		_, err = client.LeaseRevoke(t.Context(), &pb.LeaseRevokeRequest{ID: id})
		require.ErrorIs(t, err, want)
	}
	left, err := client.LeaseTimeToLive(t.Context(), &pb.LeaseTimeToLiveRequest{ID: foreign})
	require.NoError(t, err)
	require.True(t, proto.Equal(&pb.LeaseTimeToLiveResponse{ID: foreign, TTL: -1}, left))
	_, err = client.LeaseRevoke(t.Context(), &pb.LeaseRevokeRequest{ID: 7})
	require.ErrorIs(t, err, errForeignKeys)
}

func TestAListHasOnlyTheNamespacesLeases(t *testing.T) {
	own := blue.Next()
	leases := map[int64]string{own: "/blue/k", green.Next(): "/green/k", 7: "/green/old", 8: "/blue/old"}
	for _, e := range []*etcd{{leases: leases}, {leases: leases, denies: true}, {leases: leases, partial: true}} {
		list, err := pb.NewLeaseClient(e.asBlue(nil)).LeaseLeases(t.Context(), &pb.LeaseLeasesRequest{})
		require.NoError(t, err)
		require.Len(t, list.Leases, 2)
		require.ElementsMatch(t, []int64{own, 8}, []int64{list.Leases[0].ID, list.Leases[1].ID})
		require.Equal(t, e.partial, e.lookups.Load() > 0)
	}

	stranger := (&etcd{leases: leases, denies: true}).asBlue(rpctypes.ErrGRPCPermissionDenied)
	_, err := pb.NewLeaseClient(stranger).LeaseLeases(t.Context(), &pb.LeaseLeasesRequest{})
	require.ErrorIs(t, err, rpctypes.ErrGRPCPermissionDenied)
}
