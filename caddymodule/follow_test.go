package caddymodule_test

import (
	"errors"
	"fmt"
	"maps"
	"sync"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/caddymodule"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

var registerFlags = sync.OnceFunc(ExampleApp_Follow)

func TestAnotherModuleFollowsAPrefix(t *testing.T) {
	registerFlags()
	etcd := rig.StartEtcd(t)
	client := etcd.Client()
	config := fmt.Appendf(nil, `{
		"admin": {"disabled": true, "config": {"persist": false}},
		"logging": {"logs": {"default": {"level": "ERROR"}}},
		"apps": {"flags": {}, "etcd": {"clusters": {"default": {"endpoints": [%q], "mirror_dir": %q}}}}
	}`, etcd.Addr, t.TempDir())
	t.Cleanup(func() { require.NoError(t, caddy.Stop()) })
	awaitFlags := func(want map[string]string) {
		t.Helper()
		flags, err := caddy.ActiveContext().App("flags")
		require.NoError(t, err)
		rig.Eventually(t, fmt.Sprint("the flags to be ", want), func() bool {
			got := flags.(*Flags).current.Load()
			return got != nil && maps.Equal(*got, want)
		})
	}

	rig.Put(t, client, "/flags/a", "1")
	rig.Put(t, client, "/flagship", "outside")
	require.NoError(t, caddy.Load(config, true))
	awaitFlags(map[string]string{"/flags/a": "1"})
	rig.Put(t, client, "/flags/b", "2")
	awaitFlags(map[string]string{"/flags/a": "1", "/flags/b": "2"})

	require.NoError(t, caddy.Load(config, true))
	_, err := client.Delete(t.Context(), "/flags/a")
	require.NoError(t, err)
	awaitFlags(map[string]string{"/flags/b": "2"})
	require.EqualValues(t, 1, etcd.Metric("etcd_debugging_mvcc_watcher_total"))

	module, err := caddy.ActiveContext().App("etcd")
	require.NoError(t, err)
	app, enough := module.(*caddymodule.App), errors.New("enough")
	quit := func(caddymodule.Update) error { return enough }
	require.ErrorIs(t, app.Follow(t.Context(), "default", "", quit), enough)
	require.ErrorContains(t, app.Follow(t.Context(), "other", "", quit), `no etcd cluster named "other"`)
}
