package deploy

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// StartUsedProxy starts a proxy and uses it, because some series exist only after a first call of
// their kind. It returns the address of the proxy's metrics site. The cluster "default" is a hosted
// member, and nothing answers for the cluster "away".
func StartUsedProxy(t *testing.T) string {
	t.Helper()
	metrics, discovery, away := rig.Addr(t), rig.Addr(t), rig.Addr(t)
	site := func(addr, directives string) string {
		return fmt.Sprintf("http://:%s {\n%s\n}\n", rig.Port(addr), directives)
	}
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Cluster: "embedded",
		Global:  fmt.Sprintf("etcd away {\nendpoints %s\n}", rig.Addr(t)),
		Sites: site(metrics, "metrics /metrics") +
			site(discovery, "etcd_discovery {\nmax_tokens 1\n}") +
			site(away, "etcd_proxy {\ncluster away\n}\netcd_discovery {\ncluster away\n}"),
	})

	ctx, client := rig.Bounded(t), rig.Client(t, proxy.Addr)
	rig.Put(t, client, "key", "value")
	rig.Must(t)(client.Get(ctx, "key"))
	rig.Must(t)(client.Delete(ctx, "key"))
	rig.Must(t)(client.Txn(ctx).Commit())

	for _, step := range []struct {
		url  string
		want int
	}{
		{discovery + "/new?size=3", http.StatusOK},
		{discovery + "/new?size=3", http.StatusTooManyRequests},
		{away + "/v3/kv/range", http.StatusServiceUnavailable},
		{away + "/new?size=3", http.StatusServiceUnavailable},
	} {
		status, body := post(t, "http://"+step.url, `{"key":"a2V5"}`)
		require.Equal(t, step.want, status, "%s: %s", step.url, body)
	}
	return metrics
}

func post(t *testing.T, url, body string) (int, string) {
	t.Helper()
	req, err := http.NewRequestWithContext(rig.Bounded(t), http.MethodPost, url, strings.NewReader(body))
	require.NoError(t, err)
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return resp.StatusCode, string(text)
}
