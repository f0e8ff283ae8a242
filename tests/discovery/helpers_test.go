package discovery

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

const (
	unknownToken = "0123456789abcdef0123456789abcdef"
	// waiting is what etcd logs once it has asked to watch for its peers.
	waiting = "waiting for peers from discovery service"
)

func startStore(t *testing.T) *rig.Etcd {
	t.Helper()
	return rig.StartEtcd(t, "--heartbeat-interval=10", "--election-timeout=100", "--bcrypt-cost=4")
}

func startOn(t *testing.T, store *rig.Etcd, handler string) *rig.Discovery {
	t.Helper()
	return rig.StartDiscovery(t, rig.DiscoveryOptions{Cluster: "endpoints " + store.Addr, Handler: handler})
}

func sizeKey(token string) string       { return "/_etcd/registry/" + token + "/_config/size" }
func membersKey(token string) string    { return "/_etcd/registry/" + token + "/members" }
func memberKey(token, id string) string { return membersKey(token) + "/" + id }

// digest stands for a token in the store's keys.
func digest(token string) string { return fmt.Sprintf("sha256-%x", sha256.Sum256([]byte(token))) }

func storedRoot(token string) string { return "/_etcd/registry/" + digest(token) }

// registration is the value of a member that no test starts or dials.
func registration(n int) string { return fmt.Sprintf("m%d=http://127.0.0.1:%d", n, n) }

func form(value string) string { return url.Values{"value": {value}}.Encode() }

// register adds registration(n) under the ID n, over v2.
func register(t *testing.T, d *rig.Discovery, token string, n int) v2Reply {
	t.Helper()
	return v2(t, http.StatusCreated, http.MethodPut, fmt.Sprintf("%s/%s/%x?prevExist=false", d.URL, token, n), form(registration(n)))
}

func join(t *testing.T, d *rig.Discovery, token, name string, flags ...string) *rig.Joiner {
	t.Helper()
	return rig.StartJoiner(t, rig.Binary(t, "etcd"), name, append(flags, "--discovery-token="+token, "--discovery-endpoints="+d.URL)...)
}

// requireCluster checks that these members, and no others, are one healthy cluster.
func requireCluster(t *testing.T, members ...*rig.Joiner) {
	t.Helper()
	ctx := rig.Bounded(t)
	var peers []string
	for _, m := range members {
		m.WaitReady()
		peers = append(peers, "http://"+m.PeerAddr)
	}
	_, err := rig.Client(t, members[0].Addr).Put(ctx, "formed", "yes")
	require.NoError(t, err)
	for _, m := range members {
		client := rig.Client(t, m.Addr)
		got, err := client.Get(ctx, "formed")
		require.NoError(t, err)
		require.Len(t, got.Kvs, 1, m.Name)
		list, err := client.MemberList(ctx)
		require.NoError(t, err)
		var listed []string
		for _, entry := range list.Members {
			listed = append(listed, entry.PeerURLs...)
		}
		require.ElementsMatch(t, peers, listed, m.Name)
	}
}

// send returns once the headers have come. It may be called from any goroutine.
func send(ctx context.Context, method, address, body, accept string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, address, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	req.Header.Set("Accept", accept)
	return (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
}

// A reply is an HTTP response whose body may be still to come.
type reply struct {
	status int
	header http.Header
	body   io.Reader
}

func open(t *testing.T, method, address, body, accept string) reply {
	t.Helper()
	resp, err := send(rig.Bounded(t), method, address, body, accept)
	require.NoError(t, err)
	t.Cleanup(func() { _ = resp.Body.Close() })
	return reply{resp.StatusCode, resp.Header, resp.Body}
}

func (r reply) text(t *testing.T, status int) string {
	t.Helper()
	body, err := io.ReadAll(r.body)
	require.NoError(t, err)
	require.Equal(t, status, r.status, "%s", body)
	return string(body)
}

func page(t *testing.T, address string) string {
	t.Helper()
	return open(t, http.MethodGet, address, "", "text/html").text(t, http.StatusOK)
}

type v2Node struct {
	Key, Value                  string
	Dir                         bool
	Nodes                       []v2Node
	ModifiedIndex, CreatedIndex int64
}

type v2Reply struct {
	Action         string
	Node, PrevNode v2Node
	ErrorCode      int
	Message, Cause string
}

func (r reply) v2(t *testing.T, status int) (decoded v2Reply) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(r.text(t, status)), &decoded))
	require.Regexp(t, `^\d+$`, r.header.Get("X-Etcd-Index"))
	return decoded
}

func v2(t *testing.T, status int, method, address, body string) v2Reply {
	t.Helper()
	return open(t, method, address, body, "").v2(t, status)
}

func listV2(t *testing.T, d *rig.Discovery, token string) (values []string) {
	t.Helper()
	for _, node := range v2(t, http.StatusOK, http.MethodGet, d.URL+"/"+token, "").Node.Nodes {
		values = append(values, node.Value)
	}
	return values
}

func listV3(t *testing.T, client *clientv3.Client, token string) (values []string) {
	t.Helper()
	resp, err := client.Get(rig.Bounded(t), membersKey(token), clientv3.WithPrefix())
	require.NoError(t, err)
	for _, kv := range resp.Kvs {
		values = append(values, string(kv.Value))
	}
	return values
}

// watchMembers returns once the watch has been created.
func watchMembers(t *testing.T, client *clientv3.Client, token string, opts ...clientv3.OpOption) clientv3.WatchChan {
	t.Helper()
	watch := client.Watch(rig.Bounded(t), membersKey(token), append(opts, clientv3.WithPrefix(), clientv3.WithCreatedNotify())...)
	created := <-watch
	require.NoError(t, created.Err())
	require.True(t, created.Created)
	return watch
}

// announced returns the next n values, as etcd's discovery client counts them.
func announced(t *testing.T, watch clientv3.WatchChan, n int) (values []string) {
	t.Helper()
	for len(values) < n {
		resp, open := <-watch
		require.True(t, open, "the watch ended after %q", values)
		require.NoError(t, resp.Err())
		for _, event := range resp.Events {
			values = append(values, string(event.Kv.Value))
		}
	}
	return values
}

// dump returns all that is in an etcd.
func dump(t *testing.T, store *clientv3.Client) map[string]string {
	t.Helper()
	resp, err := store.Get(rig.Bounded(t), "", clientv3.WithPrefix())
	require.NoError(t, err)
	all := map[string]string{}
	for _, kv := range resp.Kvs {
		all[string(kv.Key)] = string(kv.Value)
	}
	return all
}

func waitExpired(t *testing.T, d *rig.Discovery, token string) {
	t.Helper()
	rig.Eventually(t, "the token to expire", func() bool {
		status, _ := d.Request(http.MethodGet, "/"+token, "")
		return status == http.StatusNotFound
	})
}

func waitLogged(t *testing.T, caddy *rig.Caddy, text string) {
	t.Helper()
	rig.Eventually(t, "Caddy to log: "+text, func() bool { return strings.Contains(caddy.Log(), text) })
}

func requests(d *rig.Discovery, operation, outcome string) float64 {
	return d.Metric(fmt.Sprintf(`caddy_etcd_discovery_requests_total{operation=%q,outcome=%q}`, operation, outcome))
}
