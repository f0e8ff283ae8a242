package watch_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// twins is one conversation, held with etcd and with the proxy.
type twins struct {
	t           *testing.T
	etcd, proxy stream
}

func (w twins) send(req *pb.WatchRequest) {
	w.t.Helper()
	w.etcd.send(req)
	w.proxy.send(req)
}

// next requires the same response from both, header and all.
func (w twins) next(what string) *pb.WatchResponse {
	w.t.Helper()
	want := w.etcd.next()
	requireSame(w.t, []*pb.WatchResponse{want}, []*pb.WatchResponse{w.proxy.next()}, what)
	return want
}

func (w twins) ask(req *pb.WatchRequest) *pb.WatchResponse {
	w.t.Helper()
	w.send(req)
	return w.next(req.String())
}

func TestResponsesAreEtcds(t *testing.T) {
	t.Parallel()
	etcd, proxy := startPair(t)
	run := func(name string, f func(*testing.T, twins, *server)) {
		t.Run(name, func(t *testing.T) {
			via := dial(t, proxy.Addr)
			via.put("earlier", "")
			f(t, twins{t, dial(t, etcd.Addr).watch(), via.watch()}, via)
		})
	}
	a, b := []byte("a"), []byte("b")

	run("chosen IDs are kept, and automatic ones skip them", func(t *testing.T, w twins, _ *server) {
		for _, id := range []int64{7, 1, 2, -5, math.MaxInt64} {
			require.Equal(t, id, w.ask(createRequest(&create{Key: a, WatchId: id})).WatchId)
		}
		require.Contains(t, w.ask(createRequest(&create{Key: b, WatchId: 7})).CancelReason, "duplicate")
		for _, id := range []int64{0, 3, 4, 5, 6, 8} {
			require.Equal(t, id, w.ask(createRequest(&create{Key: a})).WatchId)
		}
		require.True(t, w.ask(cancelRequest(7)).Canceled)
		require.False(t, w.ask(createRequest(&create{Key: b, WatchId: 7})).Canceled)
	})

	run("a refusal leaves the stream open", func(t *testing.T, w twins, _ *server) {
		for _, c := range []*create{
			{Key: b, RangeEnd: a},
			{Key: a, RangeEnd: a},
			{Key: a, StartRevision: -1},
			{Key: b, RangeEnd: a, StartRevision: -1, WatchId: 3},
		} {
			require.True(t, w.ask(createRequest(c)).Canceled)
		}
		require.Zero(t, w.ask(createRequest(&create{Key: a})).WatchId)
	})

	run("requests that etcd ignores get no answer", func(t *testing.T, w twins, via *server) {
		w.send(&pb.WatchRequest{})
		w.send(cancelRequest(99))
		w.send(progressRequest())
		require.True(t, w.ask(createRequest(&create{Key: a, StartRevision: math.MaxInt64})).Created)
		w.send(progressRequest())
		require.True(t, w.ask(createRequest(&create{Key: b, Filters: []pb.WatchCreateRequest_FilterType{42}})).Created)
		via.put("b", "")
		require.Len(t, w.next("the event").Events, 1)
	})

	run("an empty key is the lowest", func(t *testing.T, w twins, via *server) {
		w.ask(createRequest(&create{}))
		via.put("a", "")
		via.put("\x00", "")
		require.Equal(t, "\x00", string(w.next("the event").Events[0].Kv.Key))
	})

	run("progress follows earlier events", func(t *testing.T, w twins, via *server) {
		w.ask(createRequest(&create{Key: a, PrevKv: true}))
		for range 50 {
			via.put("a", "")
			rev := via.put("b", "")
			w.send(progressRequest())
			require.Len(t, w.next("the event").Events, 1)
			reply := w.next("the progress reply")
			require.EqualValues(t, clientv3.InvalidWatchID, reply.WatchId)
			require.Equal(t, rev, reply.Header.Revision)
		}
	})

	run("a watch from now misses a write that came back", func(t *testing.T, w twins, via *server) {
		for range 50 {
			via.put("a", "before")
			id := w.ask(createRequest(&create{Key: a})).WatchId
			via.put("a", "after")
			require.Equal(t, "after", string(w.next("the event").Events[0].Kv.Value))
			w.ask(cancelRequest(id))
		}
	})

	run("a half-closed stream delivers", func(t *testing.T, w twins, via *server) {
		w.send(createRequest(&create{Key: a}))
		require.NoError(t, w.etcd.CloseSend())
		require.NoError(t, w.proxy.CloseSend())
		w.next("the acknowledgement")
		for range 3 {
			via.put("a", "")
			require.Len(t, w.next("the event").Events, 1)
		}
	})

	run("a compacted watch keeps its ID until cancelled", func(t *testing.T, w twins, via *server) {
		rev := via.put("a", "")
		via.compact(rev)
		w.ask(createRequest(&create{Key: a, StartRevision: rev - 1, WatchId: 4}))
		require.Equal(t, rev, w.next("the compaction").CompactRevision)
		require.Contains(t, w.ask(createRequest(&create{Key: a, WatchId: 4})).CancelReason, "duplicate")
		require.True(t, w.ask(cancelRequest(4)).Canceled)

		w.ask(createRequest(&create{Key: a, StartRevision: rev, PrevKv: true}))
		require.Len(t, w.next("the compacted revision itself").Events, 1)
	})
}

func TestOnlyWatchesThatAskAreNotifiedOfProgress(t *testing.T) {
	t.Parallel()
	interval := "--watch-progress-notify-interval=100ms"
	if rig.EtcdBefore(t, version.V3_6) {
		interval = "--experimental-watch-progress-notify-interval=100ms"
	}
	etcd := rig.StartEtcd(t, interval)
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Handler: "progress_interval 100ms"})
	via := dial(t, proxy.Addr)
	rev := via.put("other", "")
	w := twins{t, dial(t, etcd.Addr).watch(), via.watch()}
	w.ask(createRequest(&create{Key: []byte("a")}))
	w.ask(createRequest(&create{Key: []byte("a"), ProgressNotify: true, StartRevision: rev + 100}))
	w.ask(createRequest(&create{Key: []byte("a"), ProgressNotify: true, WatchId: 9}))
	for range 3 {
		notice := w.next("the notification")
		require.EqualValues(t, 9, notice.WatchId)
		require.Equal(t, rev, notice.Header.Revision)
	}
}

func TestEtcdHoldsOneWatchForManyKeys(t *testing.T) {
	t.Parallel()
	const streams, each = 4, 500
	etcd, proxy := startPair(t)
	via := dial(t, proxy.Addr)
	var all []stream
	for s := range streams {
		w := via.watch()
		for i := range each {
			w.send(createRequest(&create{Key: fmt.Appendf(nil, "%d/%d", s, i)}))
		}
		for range each {
			require.True(t, w.next().Created)
		}
		all = append(all, w)
	}
	require.EqualValues(t, streams*each, proxy.Metric("caddy_etcd_watches"))
	require.EqualValues(t, 1, etcd.Metric("etcd_debugging_mvcc_watcher_total"))

	for s, w := range all {
		for i := s; i < each; i += 37 {
			rev := via.put(fmt.Sprintf("%d/%d", s, i), "")
			resp := w.next()
			require.EqualValues(t, i, resp.WatchId)
			require.Equal(t, rev, resp.Events[0].Kv.ModRevision)
		}
	}
}
