package consumers

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestAConfigThatIsRefusedSaysWhyAndDisturbsNothing(t *testing.T) {
	s := newStore(t)
	rig.Put(t, s.client, "/config/a", backend(t, "a"))
	const good = "etcd_watch /live /config/\n"
	w := s.serve(good + routeTo("/config/"))
	stream := w.events("/live?after=2")
	for directives, why := range map[string]string{
		"etcd_watch":                            "needs a key prefix",
		"etcd_watch /config/{path}":             "placeholder",
		"etcd_watch /config/{env.NO_SUCH_NAME}": "is empty",
		watchConfig + " {\nheartbeat 1ms\n}":    "heartbeat must be at least",
		watchConfig + " {\ncluster other\n}":    "no etcd cluster named",
		good + routeTo(""):                      "needs a key prefix",
		good + routeTo("{host}/"):               "must start with fixed text",
		routeTo("/config/") + "\n" + routeTo("/config/ {\ncluster other\n}"): "no etcd cluster named",
	} {
		require.ErrorContains(t, w.tryReload(directives), why, directives)
	}
	address := backend(t, "b")
	require.Equal(t, change(rig.Put(t, s.client, "/config/a", address), putItem("/config/a", address, 3)), stream.next())
	w.awaitBackends("b")
	w.awaitStreams(2)
}

func TestEachHandlerReadsTheClusterThatItNames(t *testing.T) {
	s, other := newStore(t), rig.StartEtcd(t)
	rig.Put(t, s.client, "/config/a", backend(t, "default"))
	address := backend(t, "other")
	_, err := other.Client().Put(t.Context(), "/config/a", address)
	require.NoError(t, err)
	const named = "/config/ {\ncluster other\n}"
	w := startWebsite(t, rig.ProxyOptions{Endpoints: []string{s.Addr}, Global: "etcd other {\nendpoints " + other.Addr + "\n}"},
		"etcd_watch /live "+named+"\n"+routeTo(named))
	// The start has waited only for the default cluster.
	rig.Eventually(t, "the other cluster to be ready", func() bool { return w.ReasonOf("other") == "" })
	require.Equal(t, snapshot(2, putItem("/config/a", address, 2)), w.events("/live").next())
	w.awaitBackends("other")

	resp, err := web.Post("http://"+w.addr+"/live", "text/plain", http.NoBody)
	require.NoError(t, err)
	body, err := reply{body: resp.Body}.text()
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	require.Equal(t, "other", body, "a POST goes to the next handler")
}
