package watch_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestHugeRevokeIsOneRevisionFragmentedOnRequest(t *testing.T) {
	t.Parallel()
	const keys, batch = 100_000, 1000
	etcd, proxy := startPair(t, fmt.Sprint("--max-txn-ops=", batch))
	direct, via := dial(t, etcd.Addr, anySize), dial(t, proxy.Addr, anySize)
	lease, err := via.LeaseGrant(via.ctx, &pb.LeaseGrantRequest{TTL: 3600})
	require.NoError(t, err)
	for from := 0; from < keys; from += batch {
		ops := make([]*pb.RequestOp, batch)
		for i := range ops {
			ops[i] = putOp(fmt.Sprintf("k/%048d", from+i), "", lease.ID)
		}
		via.txn(ops...)
	}
	whole := &create{Key: []byte("k/"), RangeEnd: []byte("k0")}
	split := &create{Key: whole.Key, RangeEnd: whole.RangeEnd, Fragment: true}
	wantWhole, gotWhole := direct.watch().create(whole), via.watch().create(whole)
	// This client keeps the default limit of 4 MiB, which the revision exceeds.
	small := dial(t, proxy.Addr)
	gotSplit := small.watch().create(split)

	// On a busy machine etcd stops waiting for its own revoke, which still happens.
	if _, err := via.LeaseRevoke(via.ctx, &pb.LeaseRevokeRequest{ID: lease.ID}); err != nil {
		require.ErrorIs(t, err, rpctypes.ErrGRPCTimeout)
	}
	want, got := wantWhole.next(), gotWhole.next()
	require.Equal(t, keys, len(want.Events))
	require.False(t, got.Fragment)
	requireSame(t, want.Events, got.Events, "the whole revision")

	split.StartRevision = want.Events[0].Kv.ModRevision
	for name, w := range map[string]stream{"live": gotSplit, "replayed": small.watch().create(split)} {
		for rest := want.Events; len(rest) > 0; {
			resp := w.next()
			n := min(len(resp.Events), len(rest))
			requireSame(t, rest[:n], resp.Events, name)
			rest = rest[n:]
			require.Equal(t, len(rest) > 0, resp.Fragment, name)
		}
	}
}

func TestFragmentsEndWhereEtcdsDo(t *testing.T) {
	t.Parallel()
	etcd, proxy := startPair(t)
	via := dial(t, proxy.Addr)
	for i := range 12 {
		via.put(fmt.Sprint("k/", i), strings.Repeat("x", (i+1)*80_000))
	}
	w := twins{t, dial(t, etcd.Addr).watch(), via.watch()}
	w.ask(createRequest(&create{Key: []byte("k/"), RangeEnd: []byte("k0"), PrevKv: true, Fragment: true}))
	via.txn(deleteOp("k/", "k0"))
	fragments := 1
	for w.next("a fragment").Fragment {
		fragments++
	}
	require.Greater(t, fragments, 2)
}

func TestLargeReplayFitsDefaultClientLimits(t *testing.T) {
	t.Parallel()
	_, proxy := startPair(t)
	via := dial(t, proxy.Addr)
	var revs []int64
	for range 6 {
		revs = append(revs, via.put("k", strings.Repeat("x", 1_000_000)))
	}
	for _, prevKV := range []bool{false, true} {
		w := via.watch().create(&create{Key: []byte("k"), StartRevision: revs[0], PrevKv: prevKV})
		for i, ev := range w.events(len(revs)) {
			require.Equal(t, revs[i], ev.Kv.ModRevision)
			require.Equal(t, 1_000_000, len(ev.Kv.Value))
		}
	}
}

func TestLiveWatchesDoNotWaitForAReplay(t *testing.T) {
	t.Parallel()
	const history = 1200
	etcd, proxy := startPair(t)
	direct, via := dial(t, etcd.Addr), dial(t, proxy.Addr, smallWindow)
	for range history {
		direct.put("old", strings.Repeat("x", 10_000))
	}
	via.put("live", "")
	live := via.watch().create(&create{Key: []byte("live")})
	// The replay is unread, so it cannot end before the live events have come.
	replay := via.watch().create(&create{Key: []byte("old"), StartRevision: 1})
	replay.send(progressRequest())
	var rev int64
	for range 20 {
		rev = via.put("live", "")
		require.Equal(t, rev, live.events(1)[0].Kv.ModRevision)
	}

	for i, ev := range replay.events(history) {
		require.EqualValues(t, i+1, ev.Kv.Version)
	}
	reply := replay.next()
	require.EqualValues(t, clientv3.InvalidWatchID, reply.WatchId)
	require.Equal(t, rev, reply.Header.Revision)
}

func TestSlowStreamGetsEveryEventOrACompaction(t *testing.T) {
	t.Parallel()
	const watches, writes = 800, 60
	_, proxy := startPair(t)
	via := dial(t, proxy.Addr)
	for _, compacting := range []bool{false, true} {
		key, value := fmt.Sprint("k/", compacting), strings.Repeat("x", 200)
		first := via.put(key, value) + 1
		w := dial(t, proxy.Addr, smallWindow).watch()
		next := map[int64]int64{}
		for id := range int64(watches) {
			w.create(&create{Key: []byte(key), PrevKv: true})
			next[id] = first
		}
		var last, compacted int64
		for range writes {
			last = via.put(key, value)
		}
		if compacting {
			compacted = last - 5
			via.compact(compacted)
		}

		cancelled := 0
		for len(next) > 0 {
			resp := w.next()
			id := resp.WatchId
			require.NotZero(t, next[id], "a response for watch %d, which is done", id)
			for _, ev := range resp.Events {
				require.Equal(t, next[id], ev.Kv.ModRevision)
				require.Equal(t, next[id]-1, ev.PrevKv.GetModRevision())
				next[id]++
			}
			if resp.Canceled {
				require.Equal(t, compacted, resp.CompactRevision)
				require.Less(t, next[id], compacted)
				cancelled++
			}
			if resp.Canceled || next[id] > last {
				delete(next, id)
			}
		}
		require.Equal(t, compacting, cancelled > 0, "%d watches were cancelled", cancelled)
	}
}

func TestWatchIsNotStarvedByLargeRanges(t *testing.T) {
	t.Parallel()
	const loops = 10
	etcd, proxy := startPair(t)
	direct, via := dial(t, etcd.Addr), dial(t, proxy.Addr, anySize)
	for i := range 10 {
		direct.put(fmt.Sprint("big/", i), strings.Repeat("x", 1<<20))
	}
	w := via.watch().create(&create{Key: []byte("k")})

	ctx, stop := context.WithCancel(via.ctx)
	defer stop()
	var (
		group  errgroup.Group
		ranges atomic.Int64
	)
	for range loops {
		group.Go(func() error {
			for {
				_, err := via.Range(ctx, &pb.RangeRequest{Key: []byte("big/"), RangeEnd: []byte("big0")})
				if ctx.Err() != nil {
					return nil
				}
				if err != nil {
					return err
				}
				ranges.Add(1)
			}
		})
	}
	rig.Eventually(t, "the ranges to flow", func() bool { return ranges.Load() > 0 })

	// The ranges stop only after the events have come, so a starved watch hangs.
	for range 10 {
		rev := direct.put("k", "")
		require.Equal(t, rev, w.events(1)[0].Kv.ModRevision)
	}
	stop()
	require.NoError(t, group.Wait())
}
