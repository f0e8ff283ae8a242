package clients

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// exhaust repeats a call until it is refused for its rate, and returns how many were served.
func exhaust(t *testing.T, call func() error) (served int) {
	t.Helper()
	for ; served < 2000; served++ {
		if err := call(); err != nil {
			require.ErrorIs(t, rpctypes.Error(err), rpctypes.ErrTooManyRequests)
			return served
		}
	}
	require.Fail(t, "no call was refused")
	return served
}

func TestANoisyTenantIsFoundSlowedAndDisconnectedWhileTheOthersLoseNothing(t *testing.T) {
	w := startWith(t, "", "alice", "bob", "noisy")
	conn := rig.Conn(t, w.Addr)
	quiet := map[string]context.Context{"alice": w.login(w.Addr, "alice"), "bob": w.login(w.Addr, "bob")}
	streams, written := map[string]watchStream{}, map[string][]int64{}
	for name, ctx := range quiet {
		streams[name] = openWatches(ctx, t, conn, "/"+name+"/")
	}
	work := func() {
		for name, ctx := range quiet {
			resp, err := pb.NewKVClient(conn).Put(ctx, &pb.PutRequest{Key: []byte("/" + name + "/k")})
			require.NoError(t, err)
			written[name] = append(written[name], resp.Header.Revision)
		}
	}

	noisy, noisyConn := w.login(w.Addr, "noisy"), rig.Conn(t, w.Addr)
	noisyWatch := openWatches(noisy, t, noisyConn, "/noisy/")
	calling, stop := context.WithCancel(noisy)
	var callers sync.WaitGroup
	defer callers.Wait()
	defer stop()
	for range 4 {
		callers.Go(func() {
			for calling.Err() == nil {
				_ = get(calling, noisyConn, "/noisy/hot")
			}
		})
	}
	rig.Eventually(t, "the noise", func() bool { return w.account("user:noisy").Calls > 200 })
	work()
	lines := strings.Split(w.Run("top"), "\n")
	require.Regexp(t, `^user:noisy .* /noisy/hot$`, lines[3])

	const rate = 20
	w.reload("limit user:noisy {\ncalls 20\n}")
	served := func() float64 { return w.Metric(`caddy_etcd_rpcs_total{method="KV/Range",code="OK"}`) }
	rig.Eventually(t, "a refusal", func() bool { return w.account("user:noisy").Refused > 0 })
	began, before := time.Now(), served()
	rig.Eventually(t, "many refusals", func() bool { work(); return w.account("user:noisy").Refusals["calls"] > 300 })
	require.LessOrEqual(t, served()-before, rate*(time.Since(began).Seconds()+1)+4)

	require.Regexp(t, `user:noisy +1\n`, w.Run("disconnect", "user:noisy"))
	_, err := noisyWatch.Recv()
	for err == nil { // A last progress notification may come first.
		_, err = noisyWatch.Recv()
	}
	require.Equal(t, codes.Unavailable, status.Code(err))
	require.ErrorContains(t, err, "disconnected")
	work()
	for name, stream := range streams {
		require.Equal(t, written[name], stream.revisions(len(written[name])))
		require.Zero(t, w.account("user:"+name).Refused)
	}
}

func TestTopGoesOnWithAnInterval(t *testing.T) {
	w := startWith(t, "")
	ctx, stop := context.WithCancel(rig.Bounded(t))
	top := w.Command(ctx, "top", "--interval", "100ms")
	out, err := top.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, top.Start())
	defer func() { stop(); _ = top.Wait() }()
	lines := bufio.NewScanner(out)
	for _, want := range []string{"HOT KEY  READS", "later"} {
		for !strings.Contains(lines.Text(), want) {
			require.True(t, lines.Scan())
		}
		require.NoError(t, get(ctx, rig.Conn(t, w.Addr), "later"))
	}
}

func TestEachClientHasItsOwnAllowanceAndANamedBlockWins(t *testing.T) {
	w := startWith(t, "limit {\ncalls 1\n}\nlimit ip:10.1.* {\ncalls 8\n}\nlimit ip:10.1.0.9 ip:10.2.0.0/16")
	conn := rig.Conn(t, w.Addr)
	for ip, burst := range map[string]int{"10.0.0.1": 1, "10.0.0.2": 1, "10.1.0.1": 8, "10.1.0.2": 8} {
		ctx, began := w.from(ip), time.Now()
		served := exhaust(t, func() error { return get(ctx, conn, "k") })
		require.GreaterOrEqual(t, served, burst, ip)
		require.LessOrEqual(t, float64(served), float64(burst)*(1+time.Since(began).Seconds()), ip)
	}
	for range 30 {
		require.NoError(t, get(w.from("10.1.0.9"), conn, "k"))
		require.NoError(t, get(w.from("10.2.3.4"), conn, "k"))
	}
	rig.Eventually(t, "the allowance to come back", func() bool { return get(w.from("10.0.0.1"), conn, "k") == nil })
	require.GreaterOrEqual(t, w.Metric(`caddy_etcd_refusals_total{reason="calls"}`), 4.0)
}

func TestWritesAreLimitedApartFromReads(t *testing.T) {
	w := startWith(t, "limit {\nwrites 1\n}")
	c, ctx := rig.Client(t, w.Addr), rig.Bounded(t)
	for _, write := range []clientv3.Op{
		clientv3.OpPut("k", ""), clientv3.OpDelete("jobs/1f"),
		clientv3.OpTxn(nil, nil, []clientv3.Op{clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpPut("k", "")}, nil)}),
	} {
		exhaust(t, func() error { _, err := c.Do(ctx, write); return err })
	}
	exhaust(t, func() error { _, err := c.Grant(ctx, 60); return err })
	for range 10 {
		rig.Must(t)(c.Get(ctx, "k"))
		rig.Must(t)(c.Txn(ctx).Then(clientv3.OpGet("k")).Commit())
	}
}

func TestALimitHoldsOverJSONAndForStreamsThatOpen(t *testing.T) {
	w := startWith(t, "limit {\ncalls 1\n}")
	rig.Eventually(t, "a refusal over JSON", func() bool {
		status, reply := rig.Fetch(t, http.MethodPost, "http://"+w.Addr+"/v3/kv/range", `{"key":"aw=="}`)
		return status == http.StatusTooManyRequests && strings.Contains(reply, "etcdserver: too many requests")
	})
	// Past the first hundred, refusals are held back.
	conn, ctx := rig.Conn(t, w.Addr), rig.Bounded(t)
	var opening sync.WaitGroup
	var refused atomic.Int64
	began := time.Now()
	for range 400 {
		opening.Go(func() {
			stream, err := pb.NewWatchClient(conn).Watch(ctx)
			if err == nil {
				_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte("k")}}})
				_, err = stream.Recv()
			}
			if errors.Is(err, rpctypes.ErrGRPCRequestTooManyRequests) {
				refused.Add(1)
			}
		})
	}
	opening.Wait()
	require.GreaterOrEqual(t, float64(refused.Load()), 399-time.Since(began).Seconds())
	require.GreaterOrEqual(t, time.Since(began), 500*time.Millisecond)
	rig.Eventually(t, "refused streams to be counted out", func() bool { a := w.account("ip:127.0.0.1"); return a.Streams == a.Watches })
}

func TestKeepAlivesRevokesAndUnlocksAreNeverLimited(t *testing.T) {
	w := startWith(t, "", "alice")
	c, ctx := w.user("root"), rig.Bounded(t)
	session, err := concurrency.NewSession(c)
	require.NoError(t, err)
	elsewhere, err := concurrency.NewSession(w.direct)
	require.NoError(t, err)
	foreign := concurrency.NewMutex(elsewhere, "foreign")
	require.NoError(t, foreign.Lock(ctx))
	mutex, election, locks := concurrency.NewMutex(session, "mutex"), concurrency.NewElection(session, "election"), v3lockpb.NewLockClient(c.ActiveConnection())
	require.NoError(t, mutex.Lock(ctx))
	require.NoError(t, election.Campaign(ctx, "me"))
	held, err := locks.Lock(ctx, &v3lockpb.LockRequest{Name: []byte("lock"), Lease: int64(session.Lease())})
	require.NoError(t, err)

	// One reply leaves the client in debt for longer than the test.
	w.reload("limit {\ncalls 1\nwrites 1\nread_rate 1\n}")
	rig.Put(t, w.direct, "large", strings.Repeat("v", 1000))
	exhaust(t, func() error { _, err := c.Get(ctx, "large"); return err })

	rig.Must(t)(c.Delete(ctx, foreign.Key()))
	for range 15 {
		rig.Must(t)(c.KeepAliveOnce(ctx, session.Lease()))
	}
	require.NoError(t, mutex.Unlock(ctx))
	require.NoError(t, election.Resign(ctx))
	rig.Must(t)(locks.Unlock(ctx, &v3lockpb.UnlockRequest{Key: held.Key}))
	left, err := w.direct.TimeToLive(ctx, session.Lease(), clientv3.WithAttachedKeys())
	require.NoError(t, err)
	require.Empty(t, left.Keys)

	// What only looks like an unlock is limited.
	require.Zero(t, exhaust(t, func() error { _, err := c.Delete(ctx, mutex.Key()); return err }))
	require.Zero(t, exhaust(t, func() error { _, err := locks.Unlock(ctx, &v3lockpb.UnlockRequest{Key: []byte("large")}); return err }))
	require.NoError(t, session.Close())
}

func TestReleasingWhatDoesNotExistIsLimited(t *testing.T) {
	options := rig.ProxyOptions{Handler: "namespace /t/\nlimit {\nwrites 1\n}"}
	neighbour := options.AddSite(t, "namespace /other/")
	w, ctx := start(t, options, nil), rig.Bounded(t)
	conn := rig.Conn(t, w.Addr)
	leases, locks, elections := pb.NewLeaseClient(conn), v3lockpb.NewLockClient(conn), v3electionpb.NewElectionClient(conn)
	foreign, err := rig.Client(t, neighbour).Grant(ctx, 600)
	require.NoError(t, err)
	ended, err := leases.LeaseGrant(w.from("10.1.0.1"), &pb.LeaseGrantRequest{TTL: 600})
	require.NoError(t, err)
	rig.Must(t)(leases.LeaseRevoke(w.from("10.1.0.1"), &pb.LeaseRevokeRequest{ID: ended.ID}))
	live, err := w.direct.Grant(ctx, 600)
	require.NoError(t, err)
	held, absent := "vote/"+hex(live.ID), []byte("absent/"+hex(live.ID))
	created := rig.Put(t, w.direct, "/t/"+held, "", clientv3.WithLease(live.ID))

	revoke := func(id int64) func(context.Context) error {
		return func(ctx context.Context) error {
			_, err := leases.LeaseRevoke(ctx, &pb.LeaseRevokeRequest{ID: id})
			return err
		}
	}
	unlock := func(key []byte) func(context.Context) error {
		return func(ctx context.Context) error {
			_, err := locks.Unlock(ctx, &v3lockpb.UnlockRequest{Key: key})
			return err
		}
	}
	resign := func(key []byte, revision int64) func(context.Context) error {
		return func(ctx context.Context) error {
			_, err := elections.Resign(ctx, &v3electionpb.ResignRequest{Leader: &v3electionpb.LeaderKey{Key: key, Rev: revision, Lease: int64(live.ID)}})
			return err
		}
	}
	clients := 0
	for name, call := range map[string]func(context.Context) error{
		"a lease that never was": revoke(77), "a lease that has ended": revoke(ended.ID), "another namespace's lease": revoke(int64(foreign.ID)),
		"a key that is no lock's": unlock([]byte("absent")), "a lock that is not held": unlock(absent),
		"an election that was not won": resign(absent, created), "another term of an election": resign([]byte(held), created+1),
		"a transaction that only looks like a resignation": func(ctx context.Context) error {
			_, err := clientv3.NewKVFromKVClient(pb.NewKVClient(conn), nil).Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(held), "=", created+1)).Then(clientv3.OpDelete(held)).Commit()
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			clients++
			ctx, proposals := w.from(fmt.Sprint("10.0.0.", clients)), func() float64 { return w.etcd.Metric("etcd_server_proposals_committed_total") }
			began, before, limited := time.Now(), proposals(), 0
			for range 30 {
				if errors.Is(rpctypes.Error(call(ctx)), rpctypes.ErrTooManyRequests) {
					limited++
				}
			}
			allowed := 2 + time.Since(began).Seconds()
			require.LessOrEqual(t, proposals()-before, allowed+1)
			require.LessOrEqual(t, float64(30-limited), allowed)
		})
	}
}

func TestReleasingWhatExistsIsNotLimitedWhereverItWasMade(t *testing.T) {
	options := rig.ProxyOptions{Handler: "namespace /t/\nlimit {\nwrites 1\n}"}
	unlimited := options.AddSite(t, "namespace /t/")
	w, ctx := start(t, options, nil), rig.Bounded(t)
	c := rig.Client(t, w.Addr)
	for prefix, maker := range map[string]*clientv3.Client{"": rig.Client(t, unlimited), "/t/": w.direct} {
		for range 10 {
			exhaust(t, func() error { _, err := c.Put(ctx, "k", ""); return err })
			lease, err := maker.Grant(ctx, 600)
			require.NoError(t, err)
			key := "lock/" + hex(lease.ID)
			hold := func() int64 { return rig.Put(t, maker, prefix+key, "", clientv3.WithLease(lease.ID)) }

			hold()
			rig.Must(t)(v3lockpb.NewLockClient(c.ActiveConnection()).Unlock(ctx, &v3lockpb.UnlockRequest{Key: []byte(key)}))
			leader := &v3electionpb.LeaderKey{Key: []byte(key), Rev: hold(), Lease: int64(lease.ID)}
			rig.Must(t)(v3electionpb.NewElectionClient(c.ActiveConnection()).Resign(ctx, &v3electionpb.ResignRequest{Leader: leader}))
			rig.Must(t)(c.Txn(ctx).If(clientv3.Compare(clientv3.CreateRevision(key), "=", hold())).Then(clientv3.OpDelete(key)).Commit())
			hold()
			rig.Must(t)(c.Delete(ctx, key))
			// It has no key by now, so the mirror cannot know of it.
			rig.Must(t)(c.Revoke(ctx, lease.ID))
		}
	}
}

func TestADebtOutlastsAReloadButNotItsLimit(t *testing.T) {
	const limit = "limit {\nread_rate 1KB\n}"
	w := startWith(t, limit)
	rig.Put(t, w.direct, "large", strings.Repeat("v", 1<<20))
	conn, ctx := rig.Conn(t, w.Addr), rig.Bounded(t)
	require.Equal(t, 1, exhaust(t, func() error { return get(ctx, conn, "large") }))
	w.reload(limit + "\nreads mirror")
	require.Zero(t, exhaust(t, func() error { return get(ctx, conn, "small") }))
	require.EqualValues(t, 2, w.account("ip:127.0.0.1").Refusals["read_rate"])

	options := w.Options
	options.Handler, options.Sites = "", "http://"+w.etcd.Addr+" {\nrespond ok\n}"
	require.Error(t, w.Reconfigure(options), "the port is etcd's")
	require.Zero(t, exhaust(t, func() error { return get(ctx, conn, "small") }), "a reload that failed has lifted the limit")

	w.reload("limit {\nread_rate 1GB\n}")
	rig.Eventually(t, "the debt to be paid at the new rate", func() bool { return get(ctx, conn, "small") == nil })
}

func TestAnOpenStreamIsSlowedToANewReadRateAndMissesNothing(t *testing.T) {
	w := startWith(t, "")
	conn := rig.Conn(t, w.Addr)
	slow, fast := openWatches(w.from("10.0.0.1"), t, conn, "k"), openWatches(w.from("10.0.0.2"), t, conn, "k")
	const rate, puts = 10_000, 150
	w.reload("limit ip:10.0.0.1 {\nread_rate 10KB\n}")
	began := time.Now()
	var written []int64
	for range puts {
		written = append(written, rig.Put(t, w.direct, "k", strings.Repeat("v", 20_000)))
	}
	require.Equal(t, written, fast.revisions(puts), "its neighbour on the connection is not held up")
	rig.Eventually(t, "the slow stream to move", func() bool { return w.account("ip:10.0.0.1").BytesOut > rate })
	require.Less(t, float64(w.account("ip:10.0.0.1").BytesOut), rate*(time.Since(began).Seconds()+1))
	require.NoError(t, get(w.from("10.0.0.1"), conn, "other"), "its streams leave room for its calls")

	w.reload("")
	require.Equal(t, written, slow.revisions(puts))
}

func TestAWatchLimitSpansStreamsAndAppliesToOpenOnes(t *testing.T) {
	w := startWith(t, "")
	conn := rig.Conn(t, w.Addr)
	first, second := openWatches(w.from("10.0.0.1"), t, conn, "a", "b"), openWatches(w.from("10.0.0.1"), t, conn)
	w.reload("limit {\nwatches 3\n}")
	require.False(t, second.create("c").Canceled)
	for _, stream := range []watchStream{first, second} {
		refusal := stream.create("d")
		require.True(t, refusal.Created && refusal.Canceled)
		require.Contains(t, refusal.CancelReason, "limit on watches (3)")
	}
	openWatches(w.from("10.0.0.2"), t, conn, "a", "b", "c")

	require.NoError(t, first.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: 0}}}))
	require.True(t, first.next().Canceled)
	require.False(t, second.create("d").Canceled)
	w.reload("limit {\nwatches 4\n}")
	require.False(t, first.create("e").Canceled)
	require.EqualValues(t, 2, w.account("ip:10.0.0.1").Refusals["watches"])
}

func TestDisconnectEndsKeepAlivesWaitingLocksAndJSONStreams(t *testing.T) {
	w := startWith(t, "")
	conn, ctx := rig.Conn(t, w.Addr), w.from("10.0.0.1")
	lock := func(ctx context.Context) error {
		lease, err := pb.NewLeaseClient(conn).LeaseGrant(ctx, &pb.LeaseGrantRequest{TTL: 600})
		if err == nil {
			_, err = v3lockpb.NewLockClient(conn).Lock(ctx, &v3lockpb.LockRequest{Name: []byte("lock"), Lease: lease.ID})
		}
		return err
	}
	require.NoError(t, lock(w.from("10.0.0.2")))
	ended, other := make(chan error, 3), make(chan error, 1)
	go func() { ended <- lock(ctx) }()
	otherCtx := w.from("10.0.0.3")
	go func() { other <- lock(otherCtx) }()
	keepAlive, err := pb.NewLeaseClient(conn).LeaseKeepAlive(ctx)
	require.NoError(t, err)
	go func() { _, err := keepAlive.Recv(); ended <- err }()

	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+w.Addr+"/v3/watch", strings.NewReader(`{"create_request":{"key":"aw=="}}`))
	require.NoError(t, err)
	req.Header.Set("X-Forwarded-For", "10.0.0.1")
	resp, err := new(http.Transport).RoundTrip(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	rig.Eventually(t, "the calls to be open", func() bool { return w.account("ip:10.0.0.1").Streams == 3 && w.account("ip:10.0.0.3").Streams == 1 })

	_, body := w.Post("/etcd/disconnect?client=ip:10.0.0.1")
	require.JSONEq(t, `{"client":"ip:10.0.0.1","ended":3}`, body)
	for range 2 {
		require.Equal(t, codes.Unavailable, status.Code(<-ended))
	}
	var last string
	for lines := bufio.NewScanner(resp.Body); lines.Scan(); {
		last = lines.Text()
	}
	require.Contains(t, last, "disconnected")
	require.Empty(t, other)
	require.EqualValues(t, 1, w.account("ip:10.0.0.3").Streams)
}

func TestATokenIsItsUsersInEverySpellingButNotForAnothersLogin(t *testing.T) {
	w := startWith(t, "limit {\ncalls 1\n}", "alice")
	conn, alice := rig.Conn(t, w.Addr), w.login(w.Addr, "alice")
	md, _ := metadata.FromOutgoingContext(alice)
	exhaust(t, func() error { return get(w.withToken("Bearer "+md["token"][0]), conn, "/alice/k") })
	require.EqualValues(t, 1, w.account("user:alice").Refused)

	exhaust(t, func() error {
		_, err := pb.NewAuthClient(conn).Authenticate(alice, &pb.AuthenticateRequest{Name: "root", Password: "a guess"})
		if errors.Is(err, rpctypes.ErrGRPCAuthFailed) {
			return nil
		}
		return err
	})
	require.EqualValues(t, 1, w.account("ip:127.0.0.1").Refused)
}

func TestAJWTFromElsewhereIsNotRefusedForItsNeighbours(t *testing.T) {
	w := start(t, rig.ProxyOptions{Handler: "limit {\ncalls 1\n}\nlimit user:alice"}, jwtFlags(t), "alice")
	conn, alice := rig.Conn(t, w.Addr), w.login(w.etcd.Addr, "alice")
	for w.account("ip:127.0.0.1").Refused == 0 {
		require.Error(t, get(rig.Bounded(t), conn, "/alice/k"))
	}
	require.NoError(t, get(alice, conn, "/alice/k"))
}

func TestATransactionThatWouldBeHugeOnceDecodedIsRefusedBeforeThat(t *testing.T) {
	w := startWith(t, "max_in_flight_size 16MiB")
	kv := pb.NewKVClient(rig.Conn(t, w.Addr))
	allocated := func() float64 { return w.Metric("go_memstats_alloc_bytes_total") }
	before, empty := allocated(), new(pb.Compare)
	_, err := kv.Txn(rig.Bounded(t), &pb.TxnRequest{Compare: slices.Repeat([]*pb.Compare{empty}, 2<<20)})
	require.ErrorIs(t, err, rpctypes.ErrGRPCTooManyOps)
	require.Less(t, allocated()-before, float64(64<<20))

	var puts []clientv3.Op
	for i := range 128 {
		puts = append(puts, clientv3.OpPut(fmt.Sprint(i), strings.Repeat("v", 1000)))
	}
	rig.Must(t)(rig.Client(t, w.Addr).Txn(rig.Bounded(t)).Then(puts...).Commit())
}
