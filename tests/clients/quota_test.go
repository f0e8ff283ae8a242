package clients

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"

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
