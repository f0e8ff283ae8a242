package rig

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestMetricSumsTheMatchingSeries(t *testing.T) {
	const page = `# TYPE rpcs counter
rpcs{code="OK",method="Put"} 1
rpcs{code="OK",method="Range, paged"} 2
rpcs{code="Unknown",method="Put"} 4e0
rpcs_failed 8
`
	for selector, want := range map[string]float64{
		`rpcs`:                         7,
		`rpcs{code="OK"}`:              3,
		`rpcs{method="Put",code="OK"}`: 1,
		`rpcs{method="Range, paged"}`:  2,
		`rpcs{ode="OK"}`:               0,
		`rpcs_failed`:                  8,
		`absent`:                       0,
	} {
		got, err := sumMetric(page, selector)
		require.NoError(t, err)
		require.Equal(t, want, got, selector)
	}
}

func TestClusterOutlivesItsLeader(t *testing.T) {
	t.Parallel()
	cluster := Cluster(t, 3, EtcdOptions{})
	first := cluster.Leader()
	first.Freeze()
	require.NotSame(t, first, cluster.Leader())
	first.Restart()
	first.WaitReady()
	require.EqualValues(t, 1, first.Metric("etcd_server_has_leader"))
}

func TestCutLinkIsSilentUntilHealed(t *testing.T) {
	t.Parallel()
	link := NewLink(t, StartGRPCProxy(t, []string{StartEtcd(t).Addr}).Addr)
	client := Client(t, link.Addr)
	get := func(timeout time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		_, err := client.Get(ctx, "key")
		return err
	}
	require.NoError(t, get(patience))
	link.Cut()
	require.ErrorIs(t, get(200*time.Millisecond), context.DeadlineExceeded)
	link.Heal()
	require.NoError(t, get(patience))
	link.Drop()
	require.NoError(t, get(patience))
}

func TestCaddyRestartsOnTheLastGoodConfig(t *testing.T) {
	t.Parallel()
	addr := Addr(t)
	saying := func(text string) Config {
		return Config{Sites: fmt.Sprintf("http://%s {\nrespond %s\n}", addr, text)}
	}
	caddy := StartCaddy(t, saying("one"))
	require.NoError(t, caddy.Reload(saying("two")))
	require.Error(t, caddy.Reload(Config{Sites: fmt.Sprintf("https://%s {\ntls absent.crt absent.key\n}", addr)}))
	require.NoError(t, caddy.Stop())
	caddy.Restart()
	body, _ := site{addr: addr}.probe("/")
	require.Equal(t, "two", body)
}
