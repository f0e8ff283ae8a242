package discovery

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestInstancesThatRaceMintExactlyMaxTokens(t *testing.T) {
	t.Parallel()
	store := startStore(t)
	ctx, direct := rig.Bounded(t), store.Client()
	instances := []*rig.Discovery{startOn(t, store, "max_tokens 50"), startOn(t, store, "max_tokens 50")}
	var minted, refused atomic.Int64
	var clients errgroup.Group
	for i := range 12 {
		clients.Go(func() error {
			for range 8 {
				resp, err := send(ctx, http.MethodGet, instances[i%2].URL+"/new", "", "")
				if err != nil {
					return err
				}
				_ = resp.Body.Close()
				switch resp.StatusCode {
				case http.StatusOK:
					minted.Add(1)
				case http.StatusTooManyRequests:
					refused.Add(1)
				}
				// Revisions that are no mint must not use up places.
				if _, err := direct.Put(ctx, "other", ""); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t, clients.Wait())
	require.EqualValues(t, 50, minted.Load())
	require.EqualValues(t, 46, refused.Load())

	stored, err := direct.Get(ctx, "/_etcd/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
	require.NoError(t, err)
	expiries := 0
	for _, kv := range stored.Kvs {
		if strings.HasPrefix(string(kv.Key), "/_etcd/discovery/expiry/") {
			expiries++
		}
	}
	require.Equal(t, 50, expiries)
	require.Len(t, stored.Kvs, 3*50, "a refused mint leaves nothing")
}
