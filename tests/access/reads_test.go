package access

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestMirrorReadsEqualEtcdsForRandomOptions(t *testing.T) {
	t.Parallel()
	ctx, etcd, rng := rig.Bounded(t), rig.StartQuickEtcd(t), rand.New(rand.NewPCG(4, 0))
	admin := etcd.Client()
	lease := grant(t, admin)
	write := func(n int) {
		for range n {
			if key := pick(rng, bounds); rng.IntN(5) == 0 {
				rig.Must(t)(admin.Delete(ctx, key))
			} else {
				rig.Put(t, admin, key, pick(rng, bounds), clientv3.WithLease(pick(rng, []clientv3.LeaseID{0, lease})))
			}
		}
	}
	// Some of the history is seeded, and some followed.
	write(40)
	proxy := startProxy(t, etcd.Addr, "", "reads mirror")
	direct, proxied := pb.NewKVClient(rig.Conn(t, etcd.Addr)), pb.NewKVClient(rig.Conn(t, proxy.Addr))
	f := filler{rng: rng, keys: append([]string{"", "\x00", "\x00"}, bounds...), numbers: []int64{-1, 1, 2, 3, 19, 20, 21, 30, 39, 40, 50, 60, 1000}}
	// etcd 3.5 does not check the sort target, and panics on one that it lacks.
	checksSort := !rig.EtcdBefore(t, version.V3_6)
	for _, compaction := range []int64{20, 40} {
		write(20)
		rig.Must(t)(admin.Compact(ctx, compaction))
		for range 400 {
			req := f.fill(&pb.RangeRequest{}).(*pb.RangeRequest)
			if rng.IntN(50) == 0 && checksSort {
				req.SortTarget = 9
			}
			require.Equal(t, outcome(direct.Range(ctx, req)), outcome(proxied.Range(ctx, req)), "{%v}", req)
		}
	}
}

// undecoded is a codec that leaves a reply as the bytes that came.
type undecoded struct{}

func (undecoded) Name() string                  { return "proto" }
func (undecoded) Marshal(v any) ([]byte, error) { return proto.Marshal(v.(proto.Message)) }

func (undecoded) Unmarshal(data []byte, v any) error {
	*v.(*string) = string(data)
	return nil
}

func TestLongListsFromTheMirrorAreTheBytesThatAreForwarded(t *testing.T) {
	t.Parallel()
	ctx, etcd, rng := rig.Bounded(t), rig.StartQuickEtcd(t), rand.New(rand.NewPCG(6, 0))
	admin := etcd.Client()
	lease := grant(t, admin)
	rig.Put(t, admin, "/ns/", "the key that a namespace leaves empty")
	for range 10 {
		var puts []clientv3.Op
		for _, i := range rng.Perm(700)[:100] {
			value := string(make([]byte, pick(rng, []int{0, 1, 10, 100, 100, 100, 5000})))
			puts = append(puts, clientv3.OpPut(fmt.Sprint("/ns/", i), value, clientv3.WithLease(pick(rng, []clientv3.LeaseID{0, lease}))))
		}
		rig.Must(t)(admin.Txn(ctx).Then(puts...).Commit())
	}
	options := rig.ProxyOptions{Endpoints: []string{etcd.Addr}}
	sites := [][2]string{
		{etcd.Addr, options.AddSite(t, "reads mirror")},
		{options.AddSite(t, "namespace /ns/"), options.AddSite(t, "namespace /ns/\nreads mirror")},
	}
	rig.StartProxy(t, options)
	for _, pair := range sites {
		conns := []*grpc.ClientConn{rig.Conn(t, pair[0]), rig.Conn(t, pair[1])}
		for range 100 {
			req := &pb.RangeRequest{
				Key: []byte(pick(rng, []string{"\x00", "/ns/3", "3"})), RangeEnd: []byte(pick(rng, []string{"\x00", "/ns/6", "6"})),
				Limit: pick(rng, []int64{0, 0, 1, 4, 5, 20, 300, 1000}), Revision: pick(rng, []int64{0, 0, 3, 8}), KeysOnly: rng.IntN(4) == 0,
				SortOrder: pb.RangeRequest_SortOrder(rng.IntN(3)),
			}
			var replies [2]string
			for i, conn := range conns {
				require.NoError(t, conn.Invoke(ctx, pb.KV_Range_FullMethodName, req, &replies[i], grpc.ForceCodec(undecoded{})))
			}
			require.True(t, replies[0] == replies[1], "{%v}", req)
		}
	}
}

func TestMirrorReadsTakeNoValuesFromEtcd(t *testing.T) {
	t.Parallel()
	const sent, size = "etcd_network_client_grpc_sent_bytes_total", 256 << 10
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	rig.Put(t, etcd.Client(), "a", string(make([]byte, size)))
	client := rig.Client(t, startProxy(t, etcd.Addr, "", "reads mirror").Addr)
	before := etcd.Metric(sent)
	for range 20 {
		resp, err := client.Get(ctx, "a")
		require.NoError(t, err)
		require.Len(t, resp.Kvs[0].Value, size)
	}
	// The mirror's watch may replay the last revision once.
	require.Less(t, etcd.Metric(sent)-before, 3.0*size)
}

func TestASerializableReadSeesAWriteMadeOnEtcd(t *testing.T) {
	t.Parallel()
	ctx, etcd := rig.Bounded(t), rig.StartQuickEtcd(t)
	options := rig.ProxyOptions{Endpoints: []string{etcd.Addr}}
	mirror, admin := options.AddSite(t, "reads mirror"), etcd.Client()
	for _, addr := range []string{rig.StartProxy(t, options).Addr, mirror} {
		client := rig.Client(t, addr)
		for i := range 100 {
			rig.Put(t, admin, "a", fmt.Sprint(i))
			resp, err := client.Get(ctx, "a", clientv3.WithSerializable())
			require.NoError(t, err)
			require.Equal(t, fmt.Sprint(i), string(resp.Kvs[0].Value))
		}
	}
}

// registers is the values of the keys "0", "1" and "2".
type registers [3]string

// A write is an operation's input. A read has none, and outputs registers.
type write struct {
	key   int
	value string
}

var registersModel = porcupine.Model{
	Init: func() any { return registers{} },
	Step: func(state, input, output any) (bool, any) {
		now := state.(registers)
		if w, isWrite := input.(write); isWrite {
			now[w.key] = w.value
			return true, now
		}
		return output == now, now
	},
}

func TestMirrorReadsAreLinearizable(t *testing.T) {
	t.Parallel()
	ctx, cluster := rig.Bounded(t), rig.Cluster(t, 3, rig.EtcdOptions{})
	// The mirror follows a follower, which may itself be behind.
	leader := cluster.Leader()
	follower := cluster.Members[(slices.Index(cluster.Members, leader)+1)%3]
	proxy := startProxy(t, follower.Addr, "member_sync off", "reads mirror")
	addrs := []string{leader.Addr, leader.Addr, proxy.Addr, proxy.Addr, proxy.Addr, proxy.Addr}

	start, histories := time.Now(), make([][]porcupine.Operation, len(addrs))
	var clients errgroup.Group
	for id, addr := range addrs {
		writer, reader, rng := rig.Client(t, addr), rig.Client(t, proxy.Addr), rand.New(rand.NewPCG(5, uint64(id)))
		clients.Go(func() (err error) {
			for i := 0; i < 300 && err == nil; i++ {
				op := porcupine.Operation{ClientId: id, Call: int64(time.Since(start))}
				if rng.IntN(3) == 0 {
					w := write{rng.IntN(len(registers{})), fmt.Sprint(id, "/", i)}
					op.Input = w
					_, err = writer.Put(ctx, fmt.Sprint(w.key), w.value)
				} else {
					op.Output, err = registersOf(reader.Get(ctx, "", clientv3.WithPrefix()))
				}
				op.Return = int64(time.Since(start))
				histories[id] = append(histories[id], op)
			}
			return err
		})
	}
	require.NoError(t, clients.Wait())
	history := slices.Concat(histories...)
	require.Equal(t, porcupine.Ok, porcupine.CheckOperationsTimeout(registersModel, history, time.Minute))

	stale := porcupine.Operation{Call: int64(time.Since(start)), Return: int64(time.Since(start)) + 1, Output: registers{}}
	require.Equal(t, porcupine.Illegal, porcupine.CheckOperationsTimeout(registersModel, append(history, stale), time.Minute))
}

func registersOf(resp *clientv3.GetResponse, err error) (values registers, _ error) {
	if err != nil {
		return values, err
	}
	for _, kv := range resp.Kvs {
		values[kv.Key[0]-'0'] = string(kv.Value)
	}
	return values, nil
}
