//go:build interop

package interop

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// apiserverPatience is above the rig's, as a start takes seconds of CPU.
const apiserverPatience = 2 * time.Minute

// An apiserver is a kube-apiserver on loopback, and a client that may do anything.
type apiserver struct {
	url, token string
	client     *http.Client
}

// A kubeObject is the fields that the tests use of a ConfigMap, a Secret, a list
// or a Status.
type kubeObject struct {
	Metadata kubeMetadata `json:"metadata"`
	Items    []kubeObject `json:"items,omitempty"`
	Message  string       `json:"message,omitempty"`
}

type kubeMetadata struct {
	Name            string            `json:"name,omitempty"`
	ResourceVersion string            `json:"resourceVersion,omitempty"`
	Labels          map[string]string `json:"labels,omitempty"`
	Continue        string            `json:"continue,omitempty"`
}

func (o kubeObject) names() (names []string) {
	for _, item := range o.Items {
		names = append(names, item.Metadata.Name)
	}
	return names
}

// startAPIServer waits until it is ready. It caches all resources but Secrets,
// and compacts only if flags say so.
func startAPIServer(t *testing.T, etcdServers string, flags ...string) *apiserver {
	t.Helper()
	dir, addr := t.TempDir(), rig.Addr(t)
	host, port, err := net.SplitHostPort(addr)
	require.NoError(t, err)
	cert, key, roots := rig.SelfSigned(t, "kube-apiserver")
	a := &apiserver{
		url:    "https://" + addr,
		token:  rand.Text(),
		client: &http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}},
	}
	t.Cleanup(a.client.CloseIdleConnections)
	tokens := filepath.Join(dir, "tokens.csv")
	require.NoError(t, os.WriteFile(tokens, []byte(a.token+",admin,1,system:masters\n"), 0o600))

	process := rig.Start(t, "kube-apiserver", nil, slices.Concat([]string{
		program(t, "kube-apiserver"),
		"--etcd-servers=" + etcdServers,
		"--etcd-compaction-interval=0",
		"--watch-cache-sizes=secrets#0",
		"--bind-address=" + host,
		"--secure-port=" + port,
		"--advertise-address=" + host,
		// The reconciler would refuse to publish a loopback address.
		"--endpoint-reconciler-type=none",
		"--cert-dir=" + dir,
		"--tls-cert-file=" + cert,
		"--tls-private-key-file=" + key,
		"--token-auth-file=" + tokens,
		"--service-account-issuer=" + a.url,
		"--service-account-key-file=" + key,
		"--service-account-signing-key-file=" + key,
		"--service-cluster-ip-range=192.0.2.0/24",
	}, flags)...)

	ctx, cancel := context.WithTimeout(t.Context(), apiserverPatience)
	defer cancel()
	for !a.answers(ctx, "/readyz") || !a.answers(ctx, "/api/v1/namespaces/default") {
		select {
		case <-process.Exited():
			t.Fatal("kube-apiserver exited before it was ready")
		case <-ctx.Done():
			t.Fatalf("kube-apiserver was not ready after %v", apiserverPatience)
		case <-time.After(100 * time.Millisecond):
		}
	}
	return a
}

func (a *apiserver) send(ctx context.Context, method, path string, body []byte) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, a.url+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Authorization", "Bearer "+a.token)
	req.Header.Set("Content-Type", "application/json")
	return a.client.Do(req)
}

func (a *apiserver) fetch(ctx context.Context, method, path string, body []byte) (int, []byte, error) {
	resp, err := a.send(ctx, method, path, body)
	if err != nil {
		return 0, nil, err
	}
	reply, err := io.ReadAll(resp.Body)
	return resp.StatusCode, reply, errors.Join(err, resp.Body.Close())
}

func (a *apiserver) answers(ctx context.Context, path string) bool {
	status, _, err := a.fetch(ctx, http.MethodGet, path, nil)
	return err == nil && status == http.StatusOK
}

// call sends object, which may be nil, and returns the reply.
func (a *apiserver) call(t *testing.T, method, path string, object *kubeObject) (status int, reply kubeObject) {
	t.Helper()
	var body []byte
	var err error
	if object != nil {
		body, err = json.Marshal(object)
		require.NoError(t, err)
	}
	status, body, err = a.fetch(t.Context(), method, path, body)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(body, &reply), "%s %s: %s", method, path, body)
	return status, reply
}

// expect is call for a request that must end with the given status.
func (a *apiserver) expect(t *testing.T, want int, method, path string, object *kubeObject) kubeObject {
	t.Helper()
	status, reply := a.call(t, method, path, object)
	require.Equal(t, want, status, "%s %s: %s", method, path, reply.Message)
	return reply
}

func (a *apiserver) get(t *testing.T, path string) kubeObject {
	t.Helper()
	return a.expect(t, http.StatusOK, http.MethodGet, path, nil)
}

func (a *apiserver) create(t *testing.T, collection, name string) kubeObject {
	t.Helper()
	return a.expect(t, http.StatusCreated, http.MethodPost, collection, &kubeObject{Metadata: kubeMetadata{Name: name}})
}

// namespace creates one, and returns its path.
func (a *apiserver) namespace(t *testing.T, name string) string {
	t.Helper()
	a.create(t, "/api/v1/namespaces", name)
	return "/api/v1/namespaces/" + name
}

// watch returns a function that waits for the next event after a resource version.
func (a *apiserver) watch(t *testing.T, collection, after string) func() (kind string, object kubeObject) {
	t.Helper()
	resp, err := a.send(t.Context(), http.MethodGet, collection+"?watch=true&resourceVersion="+after, nil)
	require.NoError(t, err)
	t.Cleanup(func() { _ = resp.Body.Close() })
	require.Equal(t, http.StatusOK, resp.StatusCode)
	events := json.NewDecoder(resp.Body)
	return func() (string, kubeObject) {
		t.Helper()
		var event struct {
			Type   string     `json:"type"`
			Object kubeObject `json:"object"`
		}
		require.NoError(t, events.Decode(&event))
		return event.Type, event.Object
	}
}

// consistentReads counts the consistent lists of ConfigMaps that the watch cache
// answered, and those that it gave up on and sent to etcd.
func (a *apiserver) consistentReads(t *testing.T) (fromCache, fellBack int) {
	t.Helper()
	status, page, err := a.fetch(t.Context(), http.MethodGet, "/metrics", nil)
	require.NoError(t, err)
	require.Equal(t, http.StatusOK, status)
	for line := range strings.Lines(string(page)) {
		series, value, _ := strings.Cut(strings.TrimSpace(line), "} ")
		if !strings.HasPrefix(series, "apiserver_watch_cache_consistent_read_total{") || !strings.Contains(series, `resource="configmaps"`) {
			continue
		}
		n, err := strconv.Atoi(value)
		require.NoError(t, err)
		if strings.Contains(series, `fallback="true"`) {
			fellBack += n
		} else if strings.Contains(series, `success="true"`) {
			fromCache += n
		}
	}
	return fromCache, fellBack
}
