package dropin

import (
	"crypto/tls"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const patience = time.Minute

var quick = rig.EtcdOptions{Flags: []string{"--bcrypt-cost=4", "--heartbeat-interval=50", "--election-timeout=500"}}

// newCluster also makes the test parallel.
func newCluster(t *testing.T, members int) *rig.EtcdCluster {
	t.Helper()
	t.Parallel()
	return rig.Cluster(t, members, quick)
}

// try runs one of the rig's programs, and returns its standard output, or on failure both outputs.
func try(t *testing.T, program string, args ...string) (string, error) {
	t.Helper()
	binary := rig.Binary(t, program)
	cmd := exec.CommandContext(rig.Bounded(t), binary, args...)
	cmd.Env = ownHome(t)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return string(out) + stderr.String(), err
	}
	return string(out), nil
}

func run(t *testing.T, program string, args ...string) string {
	t.Helper()
	out, err := try(t, program, args...)
	require.NoError(t, err, out)
	return out
}

// ownHome is an environment in which Caddy keeps its files to the test.
func ownHome(t *testing.T) []string {
	return []string{"XDG_DATA_HOME=" + t.TempDir(), "XDG_CONFIG_HOME=" + t.TempDir()}
}

// get returns a status of 0 and the error, if there is no answer.
func get(url string, config *tls.Config) (status int, body string) {
	client := http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: config}}
	resp, err := client.Get(url)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body) // What is cut short fails its comparison.
	return resp.StatusCode, string(text)
}

func awaitPage(t *testing.T, url string, config *tls.Config, status int, says string) {
	t.Helper()
	rig.Eventually(t, url+" to say "+says, func() bool {
		got, body := get(url, config)
		return got == status && strings.Contains(body, says)
	})
}

func valueOf(t *testing.T, c clientv3.KV, key string) string {
	t.Helper()
	resp, err := c.Get(rig.Bounded(t), key)
	require.NoError(t, err)
	require.Len(t, resp.Kvs, 1, key)
	return string(resp.Kvs[0].Value)
}

func manual(t *testing.T, page string) string {
	return readFile(t, filepath.Join(rig.Root(t), "docs", page))
}

func readFile(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// replaceFile is atomic, as a careful operator's tools are.
func replaceFile(t *testing.T, path string, content []byte) {
	require.NoError(t, os.WriteFile(path+".new", content, 0o600))
	require.NoError(t, os.Rename(path+".new", path))
}

func logs(p *rig.Process, text string) bool { return strings.Contains(p.Log(), text) }

// startSecureEtcd starts a member that wants a certificate from ca.
func startSecureEtcd(t *testing.T, ca *rig.Authority) *rig.Etcd {
	server := ca.Issue("server")
	return rig.Cluster(t, 1, rig.EtcdOptions{
		ClientTLS: ca.Trusting(ca.Issue("root")),
		Flags:     []string{"--client-cert-auth", "--trusted-ca-file=" + ca.File, "--cert-file=" + server.Cert, "--key-file=" + server.Key},
	}).Members[0]
}
