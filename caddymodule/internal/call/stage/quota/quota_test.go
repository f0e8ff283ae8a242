package quota

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/calltest"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// A fake is etcd and its mirror. A put waits for its outcome, and the test says when it is stored.
type fake struct {
	sync.Mutex
	sizes    map[string]int64
	revision int64
	outcomes chan error
	ledger   Ledger
}

func newFake() *fake {
	return &fake{sizes: map[string]int64{}, revision: 1, outcomes: make(chan error, 1)}
}

func (*fake) Latest(context.Context) (*mirror.Store, error) { return nil, nil }

func (*fake) Sync(context.Context) error { return mirror.ErrNoAnswer }

func (f *fake) Gauge(context.Context, string) (mirror.Gauge, error) {
	return func(sizes map[string]int64) mirror.Usage {
		f.Lock()
		defer f.Unlock()
		usage := mirror.Usage{Revision: f.revision, Floor: 1000, CurrentAt: time.Now()}
		for key, size := range f.sizes {
			usage.Bytes += size
			if _, wanted := sizes[key]; wanted {
				sizes[key] = size
			}
		}
		return usage
	}, nil
}

func (f *fake) store(key string, size int64) {
	f.Lock()
	defer f.Unlock()
	f.sizes["/"+key] = size
}

// conn is a new handler with a quota of 100 bytes, as after a reload.
func (f *fake) conn() grpc.ClientConnInterface {
	etcd := calltest.Etcd(func(context.Context, proto.Message) (proto.Message, error) {
		return &pb.PutResponse{Header: &pb.ResponseHeader{Revision: 2}}, <-f.outcomes
	})
	loggedIn := func(context.Context, upstream.Credential, []byte, []byte) error { return nil }
	return (&calltest.Bench{Namespace: "/"}).Conn(etcd, Stage{Limit: 100, Ledger: &f.ledger, Mirror: f, Try: loggedIn})
}

func putOf(key string, size int) *pb.PutRequest {
	return &pb.PutRequest{Key: []byte(key), Value: make([]byte, size-len("/"+key))}
}

// put has etcd answer with outcome, if the put gets that far.
func (f *fake) put(t *testing.T, key string, size int, outcome error) error {
	f.outcomes <- outcome
	_, err := pb.NewKVClient(f.conn()).Put(t.Context(), putOf(key, size))
	select {
	case unused := <-f.outcomes:
		require.Equal(t, outcome, unused)
	default:
	}
	return err
}

func TestAWriteHoldsItsRoomUntilTheMirrorHasItAndCountsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake()
		require.NoError(t, f.put(t, "a", 60, nil))
		require.ErrorIs(t, f.put(t, "b", 60, nil), rpctypes.ErrGRPCNoSpace)
		f.store("a", 60)
		require.NoError(t, f.put(t, "b", 40, nil))
		require.ErrorIs(t, f.put(t, "c", 3, nil), rpctypes.ErrGRPCNoSpace)

		f.store("a", 0)
		f.revision = 2
		require.NoError(t, f.put(t, "c", 100, nil))
	})
}

func TestAWriteOfUnknownOutcomeHoldsItsRoomAndARefusedOneDoesNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake()
		require.ErrorIs(t, f.put(t, "a", 60, rpctypes.ErrGRPCLeaseNotFound), rpctypes.ErrGRPCLeaseNotFound)
		require.ErrorIs(t, f.put(t, "b", 60, rpctypes.ErrGRPCTimeout), rpctypes.ErrGRPCTimeout)
		require.ErrorIs(t, f.put(t, "c", 60, nil), errInDoubt)
		require.ErrorIs(t, f.put(t, "b", 60, rpctypes.ErrGRPCTimeout), rpctypes.ErrGRPCTimeout, "a retry takes no more room")
		time.Sleep(doubtTime + time.Second)
		require.NoError(t, f.put(t, "c", 60, nil))
	})
}

func TestAnOverwriteKeepsTheRoomThatADeleteFrees(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake()
		f.store("a", 100)
		require.NoError(t, f.put(t, "a", 100, nil))
		f.store("a", 0)
		require.ErrorIs(t, f.put(t, "b", 10, nil), rpctypes.ErrGRPCNoSpace)
	})
}

func TestACampaignHoldsItsRoomPastTheRevisionOfItsReply(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFake()
		f.outcomes <- nil
		_, err := v3electionpb.NewElectionClient(f.conn()).Campaign(t.Context(), &v3electionpb.CampaignRequest{Lease: 1, Value: make([]byte, 60)})
		require.NoError(t, err)
		f.revision = 2
		require.ErrorIs(t, f.put(t, "b", 60, nil), errInDoubt)
	})
}

func TestATransactionIsJudgedByItsLargerBranch(t *testing.T) {
	step := func(key string, size int) *pb.RequestOp {
		return &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: putOf(key, size)}}
	}
	w := writeOf(&pb.TxnRequest{Success: []*pb.RequestOp{step("a", 31), step("b", 31)}, Failure: []*pb.RequestOp{step("c", 51)}})
	require.EqualValues(t, 60, w.growth(nil))
	require.EqualValues(t, 50, w.growth(map[string]int64{"a": 90}))

	lock := writeOf(&v3lockpb.LockRequest{Name: []byte("l"), Lease: 0xab})
	require.Equal(t, []put{{"l/ab", 4}}, lock.puts)
}
