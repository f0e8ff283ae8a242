package clients

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// valueFor returns a value with which a key of one byte, under /t/, takes so many bytes.
func valueFor(bytes int) string { return strings.Repeat("v", bytes-len("/t/k")) }

func TestAQuotaRefusesOnlyWritesThatWouldAdd(t *testing.T) {
	w := startWith(t, "namespace /t/\nquota 1000")
	c, ctx := rig.Client(t, w.Addr), rig.Bounded(t)
	full := func(_ any, err error) {
		t.Helper()
		require.ErrorIs(t, rpctypes.Error(err), rpctypes.ErrNoSpace)
	}
	rig.Put(t, w.direct, "/other/k", valueFor(5000))
	rig.Put(t, w.direct, "/t/a", valueFor(300))
	rig.Eventually(t, "the mirror", func() bool { return len(w.ask("/etcd/keys").Sizes) == 2 })
	rig.Put(t, c, "b", valueFor(300))
	full(c.Put(ctx, "c", valueFor(401)))
	rig.Put(t, c, "c", valueFor(400))

	full(c.Put(ctx, "d", ""))
	full(c.Put(ctx, "c", valueFor(401)))
	full(c.Txn(ctx).Then(clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpPut("d", "")}, nil)).Commit())
	lease, err := c.Grant(ctx, 600)
	require.NoError(t, err)
	full(v3electionpb.NewElectionClient(c.ActiveConnection()).Campaign(ctx, &v3electionpb.CampaignRequest{Name: []byte("c"), Lease: int64(lease.ID)}))
	status, reply := rig.Fetch(t, http.MethodPost, "http://"+w.Addr+"/v3/kv/put", `{"key":"ZA=="}`)
	require.Equal(t, http.StatusTooManyRequests, status)
	require.Contains(t, reply, "database space exceeded")
	require.EqualValues(t, 6, w.account("ip:127.0.0.1").Refusals["quota"])

	for range 20 {
		rig.Put(t, c, "c", valueFor(400))
	}
	rig.Put(t, c, "c", "", clientv3.WithIgnoreValue(), clientv3.WithLease(lease.ID))
	w.reload("namespace /t/\nquota 500")
	rig.Put(t, c, "b", valueFor(200))
	rig.Must(t)(c.Txn(ctx).Then(clientv3.OpDelete("a")).Commit())
	full(c.Put(ctx, "d", ""))
	rig.Must(t)(c.Revoke(ctx, lease.ID))
	rig.Put(t, c, "d", valueFor(300))
	rig.Must(t)(c.Delete(ctx, "", clientv3.WithPrefix()))
	rig.Put(t, c, "e", valueFor(500))
}

func TestWritersThatRaceCannotPassAQuota(t *testing.T) {
	w := startWith(t, "namespace /t/\nquota 20000")
	c, ctx := rig.Client(t, w.Addr), rig.Bounded(t)
	value := strings.Repeat("v", 1000-len("/t/00-00"))
	var writers sync.WaitGroup
	for i := range 50 {
		writers.Go(func() {
			for j := range 4 {
				_, _ = c.Put(ctx, fmt.Sprintf("%02d-%02d", i, j), value)
			}
		})
	}
	writers.Wait()
	// A write that is refused beside others may fit when they are done.
	for j := range 20 {
		_, _ = c.Put(ctx, fmt.Sprintf("99-%02d", j), value)
	}
	resp, err := w.direct.Get(ctx, "/t/", clientv3.WithPrefix(), clientv3.WithCountOnly())
	require.NoError(t, err)
	require.EqualValues(t, 20, resp.Count)
}

func TestAWriteThatFitsIsNotRefusedForAnothersRewrites(t *testing.T) {
	w := startWith(t, "namespace /t/\nquota 1000")
	c, ctx := rig.Client(t, w.Addr), rig.Bounded(t)
	var writers sync.WaitGroup
	for key, bytes := range map[string]int{"a": 400, "b": 300, "c": 300} {
		writers.Go(func() {
			for range 50 {
				for _, op := range []clientv3.Op{clientv3.OpPut(key, valueFor(bytes)), clientv3.OpPut(key, valueFor(bytes)), clientv3.OpDelete(key)} {
					_, err := c.Do(ctx, op)
					assert.NoError(t, err)
				}
			}
		})
	}
	writers.Wait()
}

func TestAFullNamespaceTellsAStrangerNothing(t *testing.T) {
	w := startWith(t, "namespace /alice/\nquota 10", "alice")
	_, err := rig.Client(t, w.Addr).Put(rig.Bounded(t), "key", "value")
	require.ErrorIs(t, err, rpctypes.ErrUserEmpty)
	_, err = w.user("alice").Put(rig.Bounded(t), "key", "value")
	require.ErrorIs(t, err, rpctypes.ErrNoSpace)
}

func TestALockOrAnElectionThatEtcdRefusesKeepsNoRoom(t *testing.T) {
	w := startWith(t, "namespace /t/\nquota 1000")
	c, ctx := rig.Client(t, w.Addr), rig.Bounded(t)
	elections := v3electionpb.NewElectionClient(c.ActiveConnection())
	refused := func(_ any, err error) {
		t.Helper()
		require.Error(t, err)
		rig.Put(t, c, "k", valueFor(1000))
		rig.Must(t)(c.Delete(ctx, "k"))
	}
	name := []byte("name")
	refused(v3lockpb.NewLockClient(c.ActiveConnection()).Lock(ctx, &v3lockpb.LockRequest{Name: name, Lease: 77}))
	refused(elections.Campaign(ctx, &v3electionpb.CampaignRequest{Name: name, Lease: 77}))
	for _, leader := range []*v3electionpb.LeaderKey{nil, {Lease: 77}, {Key: name, Lease: 77}, {Key: name, Lease: 77, Rev: 1}} {
		refused(elections.Proclaim(ctx, &v3electionpb.ProclaimRequest{Leader: leader, Value: name}))
	}
}

// stored is the size of the keys and values under /t/.
func (w *world) stored() (bytes int) {
	w.t.Helper()
	resp, err := w.direct.Get(rig.Bounded(w.t), "/t/", clientv3.WithPrefix())
	require.NoError(w.t, err)
	for _, kv := range resp.Kvs {
		bytes += len(kv.Key) + len(kv.Value)
	}
	return bytes
}

func TestPutsThatAreGivenUpWhileEtcdStallsCannotPassAQuota(t *testing.T) {
	t.Parallel()
	const quota, handler = 100_000, "namespace /t/\nquota 100KB"
	for name, c := range map[string]struct {
		more              string
		reloads, twoSites bool
	}{
		"plain":             {},
		"with audit":        {more: "\naudit"},
		"across reloads":    {reloads: true},
		"through two sites": {twoSites: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// While its follower is frozen, the leader takes writes and cannot commit them.
			cluster := rig.Cluster(t, 2, rig.EtcdOptions{Flags: []string{"--election-timeout=5000"}})
			options := rig.ProxyOptions{Cluster: "member_sync off", Handler: handler + c.more}
			other := options.AddSite(t, handler)
			w, follower, ctx := startBefore(t, cluster.Leader(), options), cluster.Follower(), rig.Bounded(t)
			clients := []*clientv3.Client{rig.Client(t, w.Addr)}
			if c.twoSites {
				clients = append(clients, rig.Client(t, other))
			}
			for _, client := range clients {
				rig.Put(t, client, "k", "")
			}

			follower.Freeze()
			for i := range 12 {
				brief, cancel := context.WithTimeout(ctx, 150*time.Millisecond)
				_, err := clients[i%len(clients)].Put(brief, fmt.Sprint(i), strings.Repeat("v", 60_000))
				cancel()
				require.Error(t, err)
				if c.reloads && i%4 == 0 {
					w.reload(fmt.Sprintf("%s\nlimit {\ncalls %d\n}", handler, 1000+i))
				}
			}
			follower.Thaw()
			rig.Put(t, w.direct, "after all that the leader has taken", "")

			// Whatever has been stored counts, and only once: just the rest of the quota fits.
			rig.Eventually(t, "a put of the rest of the quota", func() bool {
				stored := w.stored()
				require.LessOrEqual(t, stored, quota)
				_, err := clients[0].Put(ctx, "r", valueFor(quota-stored))
				return err == nil
			})
			_, err := clients[0].Put(ctx, "k", "1")
			require.ErrorIs(t, err, rpctypes.ErrNoSpace)
			require.Equal(t, quota, w.stored())
		})
	}
}

func TestAWriteUnderWayKeepsItsRoom(t *testing.T) {
	t.Parallel()
	const handler = "namespace /t/\nquota 1000"
	for name, c := range map[string]struct {
		// The write is of key, and leaves room.
		key       string
		room      int
		meanwhile func(*world)
	}{
		"across a reload": {"b", 200, func(w *world) { w.reload(handler + "\nreads mirror") }},
		"though the key that it replaces is deleted": {"a", 600, func(w *world) {
			rig.Must(w.t)(rig.Client(w.t, w.Addr).Delete(rig.Bounded(w.t), "a"))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			w, ctx := startWith(t, handler), rig.Bounded(t)
			relay := rig.NewRelay(t, w.etcd.Addr)
			w.reachBy(relay.Addr)
			client := rig.Client(t, w.Addr)
			rig.Must(t)(client.Txn(ctx).Then(clientv3.OpPut("a", valueFor(400))).Commit())

			relay.Delay(pb.KV_Put_FullMethodName, 2*time.Second)
			slow := make(chan error, 1)
			go func() { _, err := client.Put(ctx, c.key, valueFor(400)); slow <- err }()
			rig.Eventually(t, "the put to leave", func() bool { return relay.Calls(pb.KV_Put_FullMethodName) == 1 })
			c.meanwhile(w)
			_, err := rig.Client(t, w.Addr).Txn(ctx).Then(clientv3.OpPut("c", valueFor(c.room+1))).Commit()
			require.NoError(t, <-slow)
			require.ErrorIs(t, err, rpctypes.ErrNoSpace)
			rig.Must(t)(client.Txn(ctx).Then(clientv3.OpPut("c", valueFor(c.room))).Commit())
		})
	}
}
