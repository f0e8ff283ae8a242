// Package upstreamtest gives the tests of other packages a running Upstream.
package upstreamtest

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// Connect returns an Upstream that has reached addr, and runs until the test ends.
func Connect(t *testing.T, addr string) *upstream.Upstream {
	t.Helper()
	endpoints, err := upstream.ParseEndpoints([]string{addr}, false)
	require.NoError(t, err)
	up := upstream.New(zap.NewNop())
	up.Configure(upstream.Config{Endpoints: endpoints})
	var running contain.Group
	running.Go(func() { up.Run(t.Context()) })
	t.Cleanup(running.Wait)
	rig.Eventually(t, "etcd to be reached", func() bool { return up.Fault() == nil })
	return up
}
