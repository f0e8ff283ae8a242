package standby

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// patience is longer than the rig's, as one wait may span a plan's abandonment
// and a whole promotion.
const patience = 90 * time.Second

func eventually(t *testing.T, what string, cond func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !cond(); time.Sleep(50 * time.Millisecond) {
		require.False(t, time.Now().After(deadline), "waited %v for: %s", patience, what)
	}
}

// A setup is what the nodes of one cluster have in common.
type setup struct {
	// cluster is lines for the etcd block, and standby for the block inside it.
	cluster, standby string
	// released is the Caddy of the last release, if the nodes are to start on that.
	released string
}

// A node is a Caddy with a standby block.
type node struct {
	*rig.Proxy
	t *testing.T

	name, dataDir        string
	clientAddr, peerAddr string
	// client goes through the node's proxy.
	client *clientv3.Client
}

func newNode(t *testing.T, name string) *node {
	t.Helper()
	return &node{t: t, name: name, dataDir: filepath.Join(t.TempDir(), "data"), clientAddr: rig.Addr(t), peerAddr: rig.Addr(t)}
}

// startNode does not wait for the cluster.
func startNode(t *testing.T, name string, s setup) *node {
	t.Helper()
	return newNode(t, name).start(s)
}

func (n *node) start(s setup) *node {
	n.t.Helper()
	n.Proxy = rig.StartProxy(n.t, n.options(s))
	n.client = rig.Client(n.t, n.Addr)
	return n
}

func (n *node) options(s setup) rig.ProxyOptions {
	return rig.ProxyOptions{NoWait: true, Binary: s.released, GoServer: s.released != "", Cluster: fmt.Sprintf(
		"%s\nstandby {\nname %s\ndata_dir %s\nclient_url %s\npeer_url %s\n%s\n}", s.cluster, n.name, n.dataDir, n.clientAddr, n.peerAddr, s.standby,
	)}
}

func (n *node) reload(s setup) {
	n.t.Helper()
	require.NoError(n.t, n.Reconfigure(n.options(s)))
}

func (n *node) role() string {
	n.t.Helper()
	code, body := n.Get("/etcd/status")
	require.Equal(n.t, http.StatusOK, code, body)
	var report struct {
		Clusters map[string]struct{ Role string }
	}
	require.NoError(n.t, json.Unmarshal([]byte(body), &report))
	return report.Clusters["default"].Role
}

// awaitRole waits until the node is ready, and both its status and its metrics
// show the role.
func (n *node) awaitRole(role string) {
	n.t.Helper()
	eventually(n.t, n.name+" to be a ready "+role, func() bool {
		return n.Ready() && n.role() == role && n.Metric(`caddy_etcd_role{role="`+role+`"}`) == 1
	})
	require.EqualValues(n.t, 1, n.Metric("caddy_etcd_role"))
}

func (n *node) awaitLog(text string) {
	n.t.Helper()
	eventually(n.t, fmt.Sprintf("%s to log %q", n.name, text), func() bool { return strings.Contains(n.Log(), text) })
}

// An answer is the admin API's. Its code is 0 if there was none.
type answer struct {
	code int
	body string
}

// beginPromotion sends the request, and does not wait for its answer.
func (n *node) beginPromotion(query string) <-chan answer {
	answered := make(chan answer, 1)
	go func() {
		client := http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
		resp, err := client.Post("http://"+n.Admin+"/etcd/promote"+query, "", nil)
		if err != nil {
			answered <- answer{body: err.Error()}
			return
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body)
		answered <- answer{resp.StatusCode, string(body)}
	}()
	return answered
}

func (n *node) promote(query string) {
	n.t.Helper()
	got := <-n.beginPromotion(query)
	require.Equal(n.t, http.StatusOK, got.code, got.body)
	require.Contains(n.t, got.body, `"role":"voter"`)
	require.NotContains(n.t, got.body, `"learner":true`)
}

func (n *node) refuses(query, reason string) {
	n.t.Helper()
	got := <-n.beginPromotion(query)
	require.Equal(n.t, http.StatusConflict, got.code, got.body)
	require.Contains(n.t, got.body, reason)
}

// command runs "caddy etcd" on the node.
func (n *node) command(args ...string) (string, error) {
	argv := slices.Concat([]string{"etcd"}, args, []string{"--address", n.Admin})
	out, err := exec.CommandContext(n.t.Context(), rig.Binary(n.t, "caddy"), argv...).CombinedOutput()
	return string(out), err
}

// awaitSetAside waits until a removed node is a proxy, with its database kept.
func (n *node) awaitSetAside() {
	n.t.Helper()
	eventually(n.t, n.name+" to set its data aside", func() bool {
		kept, _ := filepath.Glob(filepath.Join(n.dataDir, "removed-*", "snap", "db"))
		return len(kept) == 1
	})
	n.awaitRole("proxy")
	require.NoDirExists(n.t, filepath.Join(n.dataDir, "member"))
}

func names(nodes ...*node) []string {
	all := make([]string, len(nodes))
	for i, n := range nodes {
		all[i] = n.name
	}
	return all
}

func without(nodes []*node, gone ...*node) []*node {
	return slices.DeleteFunc(slices.Clone(nodes), func(n *node) bool { return slices.Contains(gone, n) })
}
