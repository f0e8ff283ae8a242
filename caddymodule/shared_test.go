package caddymodule

import (
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/caddyserver/caddy/v2"
	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A rejecter is an app that fails after the etcd app has started. Its error has the prefixes that
// were in effect at that moment.
type rejecter struct{ etcd *App }

var registerRejecter = sync.OnceFunc(func() { caddy.RegisterModule(rejecter{}) })

func (rejecter) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "rejecter", New: func() caddy.Module { return new(rejecter) }}
}

func (r *rejecter) Provision(ctx caddy.Context) error {
	app, err := ctx.App("etcd")
	r.etcd, _ = app.(*App)
	return err
}

// Start starts the etcd app itself, because Caddy starts apps in no fixed order.
func (r *rejecter) Start() error {
	err := r.etcd.Start()
	return errors.Join(err, fmt.Errorf("rejected with %v", prefixesInEffect()))
}

func (*rejecter) Stop() error { return nil }

func prefixesInEffect() map[string]string {
	prefixes := map[string]string{}
	for name, c := range runningClusters() {
		prefixes[name] = string(c.Status().MirrorPrefix)
	}
	return prefixes
}

func TestAConfigThatCaddyRejectsIsNeverApplied(t *testing.T) {
	registerRejecter()
	t.Setenv("XDG_DATA_HOME", t.TempDir())
	// The port is reserved, and nothing answers on it.
	addr := rig.Addr(t)
	cluster := func(name, prefix string) string {
		return fmt.Sprintf(`%q: {"endpoints": [%q], "mirror_prefix": %q}`, name, addr, prefix)
	}
	load := func(clusters, otherApps string) error {
		return caddy.Load(fmt.Appendf(nil, `{
			"admin": {"disabled": true, "config": {"persist": false}},
			"logging": {"logs": {"default": {"level": "ERROR"}}},
			"apps": {"etcd": {"clusters": {%s}} %s}
		}`, clusters, otherApps), true)
	}
	t.Cleanup(func() { require.NoError(t, caddy.Stop()) })

	require.NoError(t, load(cluster("default", "/first/"), ""))
	running := runningClusters()["default"]

	err := load(cluster("default", "/rejected/")+","+cluster("new", "/new/"), `, "rejecter": {}`)
	require.ErrorContains(t, err, "default:/first/")
	require.Equal(t, map[string]string{"default": "/first/"}, prefixesInEffect())

	require.NoError(t, load(cluster("default", "/second/"), ""))
	require.Equal(t, map[string]string{"default": "/second/"}, prefixesInEffect())
	require.Same(t, running, runningClusters()["default"])

	require.NoError(t, caddy.Stop())
	require.Empty(t, runningClusters())
}
