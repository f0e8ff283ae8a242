package faults

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	// etcdSent counts a reply when etcd queues it.
	etcdSent = "etcd_network_client_grpc_sent_bytes_total"
	// listSize is more than the budget of a crowded proxy, so that its lists take turns.
	listSize = 4 << 20
)

var (
	largeList = &pb.RangeRequest{Key: []byte("/large/"), RangeEnd: []byte("/large0")}
	anySize   = grpc.MaxCallRecvMsgSize(math.MaxInt32)
)

// A crowded is a proxy with a budget of 1 MiB, whose etcd has listSize bytes in largeList.
type crowded struct {
	etcd  *rig.Etcd
	proxy *rig.Proxy
	kv    pb.KVClient
}

func startCrowded(t *testing.T, options string) crowded {
	t.Helper()
	const keys = 32
	etcd := rig.StartEtcd(t)
	direct := etcd.Client()
	for i := range keys {
		_, err := direct.Put(rig.Bounded(t), fmt.Sprint("/large/", i), strings.Repeat(string(rune('A'+i)), listSize/keys))
		require.NoError(t, err)
	}
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Handler: "max_in_flight_size 1MiB\n" + options})
	return crowded{etcd, proxy, pb.NewKVClient(rig.Conn(t, proxy.Addr, grpc.WithDefaultCallOptions(anySize)))}
}

// occupy has a client stall on a large reply, and so hold the budget, until leave is called.
func (c crowded) occupy(t *testing.T) (leave func()) {
	t.Helper()
	ctx, leave := context.WithCancel(t.Context())
	t.Cleanup(leave)
	call, err := narrowConn(t, c.proxy.Addr).NewStream(ctx, &grpc.StreamDesc{}, pb.KV_Range_FullMethodName)
	require.NoError(t, err)
	require.NoError(t, call.SendMsg(largeList))
	header, err := call.Header()
	require.NoError(t, err)
	require.NotNil(t, header, "the reply has begun")
	return leave
}

func forEachReads(t *testing.T, test func(t *testing.T, reads string)) {
	t.Parallel()
	for _, reads := range []string{"reads upstream", "reads mirror"} {
		t.Run(reads, func(t *testing.T) {
			t.Parallel()
			test(t, reads)
		})
	}
}

func listAsJSON(ctx context.Context, addr string) (string, error) {
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+addr+"/v3/kv/range", strings.NewReader(`{"key":"L2xhcmdlLw==","range_end":"L2xhcmdlMA=="}`))
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	// protojson puts in spaces that differ from one binary to another.
	return strings.ReplaceAll(string(body), " ", ""), err
}

func TestListsThatOverflowTheBudgetAreAllServed(t *testing.T) {
	forEachReads(t, func(t *testing.T, reads string) {
		c, ctx := startCrowded(t, reads), rig.Bounded(t)
		direct := pb.NewKVClient(rig.Conn(t, c.etcd.Addr))
		var clients errgroup.Group
		for _, change := range []*pb.RangeRequest{{}, {Limit: 9}, {SortOrder: pb.RangeRequest_DESCEND}, {MinModRevision: 10}, {Revision: 20}} {
			req := proto.CloneOf(largeList)
			proto.Merge(req, change)
			want, err := direct.Range(ctx, req, anySize)
			require.NoError(t, err)
			for range 4 {
				clients.Go(func() error {
					got, err := c.kv.Range(ctx, req)
					if err == nil && !proto.Equal(want, got) {
						err = fmt.Errorf("the reply to {%v} is not etcd's", req)
					}
					return err
				})
			}
		}
		want, err := listAsJSON(ctx, c.etcd.Addr)
		require.NoError(t, err)
		for range 4 {
			clients.Go(func() error {
				got, err := listAsJSON(ctx, c.proxy.Addr)
				if err == nil && got != want {
					err = fmt.Errorf("the JSON is not etcd's: %.200s", got)
				}
				return err
			})
		}
		require.NoError(t, clients.Wait())
	})
}

func TestOnlyLargeReadsWaitForAClientThatStalls(t *testing.T) {
	forEachReads(t, func(t *testing.T, reads string) {
		c, ctx := startCrowded(t, reads), rig.Bounded(t)
		leave := c.occupy(t)
		patient := make(chan error, 1)
		go func() {
			_, err := c.kv.Range(ctx, largeList)
			patient <- err
		}()

		for _, read := range []func(context.Context) error{
			func(ctx context.Context) error { _, err := c.kv.Range(ctx, largeList); return err },
			func(ctx context.Context) error {
				_, err := c.kv.Txn(ctx, &pb.TxnRequest{Success: []*pb.RequestOp{{Request: &pb.RequestOp_RequestRange{RequestRange: largeList}}}})
				return err
			},
			func(ctx context.Context) error {
				_, err := listAsJSON(ctx, c.proxy.Addr)
				return status.FromContextError(err).Err()
			},
		} {
			hasty, cancel := context.WithTimeout(ctx, 500*time.Millisecond)
			require.Equal(t, codes.DeadlineExceeded, status.Code(read(hasty)))
			cancel()
		}

		_, err := c.kv.Put(ctx, &pb.PutRequest{Key: []byte("/small/1"), Value: make([]byte, 60<<10)})
		require.NoError(t, err)
		small, err := c.kv.Range(ctx, &pb.RangeRequest{Key: []byte("/small/"), RangeEnd: []byte("/small0")})
		require.NoError(t, err)
		require.Len(t, small.Kvs, 1)
		keys, err := c.kv.Range(ctx, &pb.RangeRequest{Key: largeList.Key, RangeEnd: largeList.RangeEnd, KeysOnly: true})
		require.NoError(t, err)
		deleted, err := c.kv.DeleteRange(ctx, &pb.DeleteRangeRequest{Key: largeList.Key, RangeEnd: largeList.RangeEnd, PrevKv: true})
		require.NoError(t, err, "a write gets its reply, however large")
		require.Len(t, deleted.PrevKvs, len(keys.Kvs))

		require.Empty(t, patient)
		leave()
		require.NoError(t, <-patient)
	})
}

func TestAMirrorReadThatWaitsIsNotSentToEtcd(t *testing.T) {
	t.Parallel()
	c := startCrowded(t, "reads mirror")
	leave, before := c.occupy(t), c.etcd.Metric(etcdSent)
	var patient errgroup.Group
	var list *pb.RangeResponse
	ctx := rig.Bounded(t)
	patient.Go(func() (err error) {
		list, err = c.kv.Range(ctx, largeList)
		return err
	})
	// This outlasts the proxy's patience with a mirror that lags.
	hasty, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	_, err := c.kv.Range(hasty, largeList)
	require.Equal(t, codes.DeadlineExceeded, status.Code(err))

	// The revision at which the read began is gone when its turn comes.
	put, err := c.etcd.Client().Put(ctx, "/large/new", "")
	require.NoError(t, err)
	_, err = c.kv.Compact(ctx, &pb.CompactionRequest{Revision: put.Header.Revision})
	require.NoError(t, err)
	leave()
	require.NoError(t, patient.Wait())
	require.Greater(t, proto.Size(list), listSize)
	require.Less(t, c.etcd.Metric(etcdSent)-before, float64(listSize))
}

func TestAReplyThatWaitsEndsWithItsMember(t *testing.T) {
	t.Parallel()
	c, ctx := startCrowded(t, ""), rig.Bounded(t)
	c.occupy(t)
	before, waiting := c.etcd.Metric(etcdSent), make(chan error, 1)
	go func() {
		_, err := c.kv.Range(ctx, largeList)
		waiting <- err
	}()
	rig.Eventually(t, "etcd to answer", func() bool { return c.etcd.Metric(etcdSent) > before+listSize })
	c.etcd.Kill()
	require.Equal(t, codes.Unavailable, status.Code(<-waiting))
}

func TestLargeRequestsAreRefusedBesideAClientThatStalls(t *testing.T) {
	t.Parallel()
	const limit, large = 1 << 20, 400 << 10
	proxy, direct := proxied(t, rig.ProxyOptions{Handler: "max_in_flight_size 1MiB"})
	value := strings.Repeat("A", large)
	for _, key := range []string{"/large/1", "/large/2", "/large/3"} {
		_, err := direct.Put(rig.Bounded(t), key, value)
		require.NoError(t, err)
	}
	kv := pb.NewKVClient(rig.Conn(t, proxy.Addr))
	h2c := new(http.Protocols)
	h2c.SetUnencryptedHTTP2(true)
	web := &http.Transport{Protocols: h2c}
	t.Cleanup(web.CloseIdleConnections)
	post := func(ctx context.Context, path, contentType string, body io.Reader) (status int) {
		req, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+proxy.Addr+path, body)
		req.Header.Set("Content-Type", contentType)
		resp, err := web.RoundTrip(req)
		if err != nil {
			return 0
		}
		defer resp.Body.Close()
		return resp.StatusCode
	}
	// unfinished sends the start of a request, and no more until ctx ends.
	unfinished := func(ctx context.Context, path, contentType, start string) {
		rest, never := io.Pipe()
		context.AfterFunc(ctx, func() { _ = never.Close() })
		go post(ctx, path, contentType, io.MultiReader(strings.NewReader(start), rest))
	}
	// Alone each of these passes, and beside a stalled client none does.
	refusals := func() (n int) {
		if _, err := kv.Put(rig.Bounded(t), &pb.PutRequest{Key: []byte("/put"), Value: []byte(value)}); err != nil {
			require.Equal(t, codes.ResourceExhausted, status.Code(err))
			require.ErrorContains(t, err, "max_in_flight_size")
			n++
		}
		if code := post(rig.Bounded(t), "/v3/kv/put", "application/json", strings.NewReader(`{"key":"L3B1dA==","value":"`+value+`"}`)); code != http.StatusOK {
			require.Equal(t, http.StatusTooManyRequests, code)
			n++
		}
		return n
	}

	for name, stall := range map[string]func(context.Context){
		"a gRPC request": func(ctx context.Context) {
			unfinished(ctx, pb.KV_Put_FullMethodName, "application/grpc", string(rpc.AppendPrefix(nil, 2*limit))+strings.Repeat("A", limit))
		},
		"a JSON request": func(ctx context.Context) {
			unfinished(ctx, "/v3/kv/put", "application/json", `{"value":"`+strings.Repeat("A", limit))
		},
		"a reply": func(ctx context.Context) {
			call, err := narrowConn(t, proxy.Addr).NewStream(ctx, &grpc.StreamDesc{}, pb.KV_Range_FullMethodName)
			require.NoError(t, err)
			require.NoError(t, call.SendMsg(largeList))
		},
	} {
		rig.Eventually(t, "large calls to pass", func() bool { return refusals() == 0 })
		ctx, leave := context.WithCancel(t.Context())
		// A stalling call may itself be refused, if it meets one of the others.
		rig.Eventually(t, "large calls to be refused beside "+name, func() bool { stall(ctx); return refusals() == 2 })
		_, err := kv.Put(rig.Bounded(t), &pb.PutRequest{Key: []byte("/small"), Value: make([]byte, 32<<10)})
		require.NoError(t, err)
		leave()
	}
	rig.Eventually(t, "large calls to pass", func() bool { return refusals() == 0 })
}
