package watch_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var seed = flag.Uint64("seed", 1, "seed of the differential test")

// A transcript is what one stream has said, apart from how it batched events.
type transcript struct {
	stream
	events map[int64][]*mvccpb.Event
	// control holds each watch's acknowledgement and cancellations.
	control map[int64][]*pb.WatchResponse
	// told is the highest revision in the header of a watch's events.
	told map[int64]int64
	// origin is the last header, without its revision.
	origin *pb.ResponseHeader
}

func record(s stream) *transcript {
	return &transcript{
		stream: s, events: map[int64][]*mvccpb.Event{},
		control: map[int64][]*pb.WatchResponse{}, told: map[int64]int64{},
	}
}

func (r *transcript) until(done func() bool) {
	r.t.Helper()
	for !done() {
		resp := r.next()
		id, origin := resp.WatchId, proto.CloneOf(resp.Header)
		origin.Revision = 0
		if r.origin != nil {
			requireSame(r.t, []*pb.ResponseHeader{r.origin}, []*pb.ResponseHeader{origin}, "the header")
		}
		r.origin = origin
		if len(resp.Events) == 0 {
			r.control[id] = append(r.control[id], resp)
			continue
		}
		require.Greater(r.t, resp.Events[0].Kv.ModRevision, r.told[id], "a client that resumed from the header would lose this")
		require.GreaterOrEqual(r.t, resp.Header.Revision, resp.Events[len(resp.Events)-1].Kv.ModRevision)
		r.events[id], r.told[id] = append(r.events[id], resp.Events...), resp.Header.Revision
	}
}

// A comparison gives etcd and the proxy the same watches.
type comparison struct {
	t           *testing.T
	etcd, proxy *transcript
	requests    []*create
	open        []int64
	compared    int
}

// ask waits until both streams have said n more things about a watch.
func (c *comparison) ask(req *pb.WatchRequest, id int64, n int) {
	for _, r := range []*transcript{c.etcd, c.proxy} {
		want := len(r.control[id]) + n
		r.send(req)
		r.until(func() bool { return len(r.control[id]) >= want })
	}
	requireSame(c.t, c.etcd.control[id], c.proxy.control[id], req.String())
}

func (c *comparison) create(req *create, compacted int64) {
	id := int64(len(c.requests))
	c.requests = append(c.requests, req)
	if req.StartRevision == 0 || req.StartRevision >= compacted {
		c.ask(createRequest(req), id, 1)
		c.open = append(c.open, id)
		return
	}
	c.ask(createRequest(req), id, 2)
	c.ask(cancelRequest(id), id, 1)
}

// settle compares everything up to rev, which must be current. No watch may
// start after it.
func (c *comparison) settle(direct *rig.Etcd, rev int64) {
	// etcd drops a progress request while a watch is catching up.
	rig.Eventually(c.t, "etcd's watches to catch up", func() bool {
		return direct.Metric("etcd_debugging_mvcc_slow_watcher_total") == 0
	})
	c.ask(progressRequest(), clientv3.InvalidWatchID, 1)
	replies := c.proxy.control[clientv3.InvalidWatchID]
	require.Equal(c.t, rev, replies[len(replies)-1].Header.Revision)
	for id, req := range c.requests {
		want := c.etcd.events[int64(id)]
		requireSame(c.t, want, c.proxy.events[int64(id)], fmt.Sprintf("watch %d (%v)", id, req))
		c.compared += len(want)
	}
	clear(c.etcd.events)
	clear(c.proxy.events)
}

// restrict turns auth on. It returns root's token, and the proxy's options for a
// user who may read all that is watched but may not take a snapshot.
func restrict(t *testing.T, etcd *rig.Etcd, l *workload) (token, options string) {
	key, end := l.everything()
	ctx, client := rig.Bounded(t), etcd.Client()
	watched := rig.Permission{Kind: clientv3.PermissionType(clientv3.PermRead), Key: key, End: end}
	rig.EnableAuth(t, client, "secret", rig.NewUser("reader", "secret", watched))
	root, err := client.Authenticate(ctx, "root", "secret")
	require.NoError(t, err)
	return root.Token, "username reader\npassword secret"
}

func TestEventStreamsEqualEtcds(t *testing.T) {
	t.Parallel()
	pasts := []struct {
		name  string
		write func(*workload, *server)
	}{
		{"never compacted", func(*workload, *server) {}},
		{"compacted at puts and deletes", func(l *workload, s *server) {
			rev := l.writeDeletes(s, true)
			for range 40 {
				l.write(s)
			}
			l.compact(s, rev)
		}},
		{"compacted at a last revision of deletes", func(l *workload, s *server) { l.compact(s, l.writeDeletes(s, false)) }},
	}
	for i, seeding := range []string{"snapshot", "range", "prefix"} {
		for j, past := range pasts {
			t.Run(seeding+"/"+past.name, func(t *testing.T) {
				t.Parallel()
				l := &workload{Rand: rand.New(rand.NewPCG(*seed, uint64(i*len(pasts)+j)))}
				if seeding == "prefix" {
					l.prefix = "a"
				}
				compareWithEtcd(t, l, seeding != "snapshot", past.write)
			})
		}
	}
}

func compareWithEtcd(t *testing.T, l *workload, fromRange bool, past func(*workload, *server)) {
	etcd := rig.StartEtcd(t, "--bcrypt-cost=4")
	direct := dial(t, etcd.Addr)
	for range 100 {
		l.write(direct)
	}
	past(l, direct)

	options := rig.ProxyOptions{Endpoints: []string{etcd.Addr}}
	if fromRange {
		var token string
		token, options.Cluster = restrict(t, etcd, l)
		direct.ctx = metadata.AppendToOutgoingContext(direct.ctx, rpctypes.TokenFieldNameGRPC, token)
	}
	if l.prefix != "" {
		options.Cluster, options.Handler = options.Cluster+"\nmirror_prefix "+l.prefix, "reads mirror"
	}
	options.Cluster += "\nmirror_check 100ms"
	proxy := rig.StartProxy(t, options)
	require.Equal(t, fromRange && l.prefix == "", strings.Contains(proxy.Log(), "seeding from a range"))
	via := dial(t, proxy.Addr)
	via.ctx = direct.ctx

	c := &comparison{t: t, etcd: record(direct.watch()), proxy: record(via.watch())}
	for round := range 6 {
		key, end := l.everything()
		everything := &create{Key: []byte(key), RangeEnd: []byte(end), PrevKv: true, StartRevision: max(1, l.compacted)}
		c.create(everything, l.compacted)
		for range 12 {
			c.create(l.watch(), l.compacted)
			for range l.IntN(5) {
				l.write(direct)
			}
			// A write through the proxy tells it the revision, which its headers then share with etcd's.
			l.rev = via.txn(l.putOp(l.key()))
		}
		deletes := l.writeDeletes(via, round%2 == 0)
		l.rev = via.txn(l.putOp(l.key()))
		if l.prefix != "" {
			l.rev = direct.txn(l.putOp("outside"))
			compareReads(t, l, direct, via)
		}
		c.settle(etcd, l.rev)

		for range 5 {
			i := l.IntN(len(c.open))
			c.ask(cancelRequest(c.open[i]), c.open[i], 1)
			c.open = slices.Delete(c.open, i, i+1)
		}
		switch round % 3 {
		case 0:
			l.compact(via, l.compacted+1+l.Int64N(l.rev-l.compacted))
		case 1:
			l.compact(via, deletes)
		}
	}
	require.Greater(t, c.compared, 1000, "the workload is too quiet to prove anything")
	require.Zero(t, proxy.Metric("caddy_etcd_reseeds_total"))
}

// compareReads reads all that is watched, now and at revisions around the history's ends.
func compareReads(t *testing.T, l *workload, direct, via *server) {
	key, end := l.everything()
	for _, rev := range []int64{0, l.compacted - 1, l.compacted, l.compacted + l.Int64N(l.rev-l.compacted), l.rev, l.rev + 1} {
		req := &pb.RangeRequest{Key: []byte(key), RangeEnd: []byte(end), Revision: rev}
		want, wantErr := direct.Range(direct.ctx, req)
		got, err := via.Range(via.ctx, req)
		require.Equal(t, fmt.Sprint(wantErr), fmt.Sprint(err), "at revision %d", rev)
		requireSame(t, []*pb.RangeResponse{want}, []*pb.RangeResponse{got}, req.String())
	}
}

func TestCompactionMadeElsewhereIsFollowed(t *testing.T) {
	t.Parallel()
	etcd, proxy := startPair(t)
	direct, via := dial(t, etcd.Addr), dial(t, proxy.Addr)
	first := direct.put("k", "")
	direct.put("k", "")
	rev := direct.put("k", "")
	direct.compact(rev)
	rig.Eventually(t, "the proxy to compact", func() bool {
		return via.watch().create(&create{Key: []byte("k"), StartRevision: first}).next().CompactRevision == rev
	})
}
