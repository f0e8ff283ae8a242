package faults

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestMain(m *testing.M) { rig.RunInTurn(m, min(2*runtime.GOMAXPROCS(0), 8)) }

// proxied starts one member and a proxy of it, and returns the member's client.
func proxied(t *testing.T, options rig.ProxyOptions) (*rig.Proxy, *clientv3.Client) {
	t.Helper()
	etcd := rig.StartEtcd(t)
	options.Endpoints = []string{etcd.Addr}
	return rig.StartProxy(t, options), etcd.Client()
}

// proxyStatus is a cluster's entry in GET /etcd/status.
type proxyStatus struct {
	Ready, Auth               bool
	Reason, Role              string
	Revision                  int64
	UpstreamRevision          int64   `json:"upstream_revision"`
	CompactRevision           int64   `json:"compact_revision"`
	LagSeconds                float64 `json:"lag_seconds"`
	CatchingUp                int64   `json:"catching_up"`
	UpstreamWatches           int64   `json:"upstream_watches"`
	Watches, Streams, Reseeds int64
	Cancels                   map[string]int64
	Members                   []listedMember
}

type listedMember struct {
	ID, Name         string
	ClientURLs       []string `json:"client_urls"`
	PeerURLs         []string `json:"peer_urls"`
	Learner, Current bool
}

func statusOf(t *testing.T, proxy *rig.Proxy) proxyStatus {
	t.Helper()
	code, body := proxy.Get("/etcd/status")
	require.Equal(t, http.StatusOK, code, body)
	var report struct{ Clusters map[string]proxyStatus }
	require.NoError(t, json.Unmarshal([]byte(body), &report))
	require.Contains(t, report.Clusters, "default")
	return report.Clusters["default"]
}

func awaitStatus(t *testing.T, proxy *rig.Proxy, what string, cond func(proxyStatus) bool) {
	t.Helper()
	rig.Eventually(t, what, func() bool { return cond(statusOf(t, proxy)) })
}

// inUse returns the member that the proxy is following.
func inUse(t *testing.T, proxy *rig.Proxy, etcd *rig.EtcdCluster) (member *rig.Etcd) {
	t.Helper()
	awaitStatus(t, proxy, "a member to be in use", func(s proxyStatus) bool {
		for _, listed := range s.Members {
			for _, m := range etcd.Members {
				if listed.Current && listed.Name == m.Name {
					member = m
				}
			}
		}
		return member != nil
	})
	return member
}

// other returns a member that is not m.
func other(etcd *rig.EtcdCluster, m *rig.Etcd) *rig.Etcd {
	if etcd.Members[0] == m {
		return etcd.Members[1]
	}
	return etcd.Members[0]
}

func siteSaying(addr, text string) string {
	return fmt.Sprintf("http://%s {\nrespond %s\n}\n", addr, text)
}

func requireSays(t *testing.T, addr, text string) {
	t.Helper()
	require.Equal(t, text, says(t, addr))
}

func says(t *testing.T, addr string) string {
	t.Helper()
	client := http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := client.Get("http://" + addr)
	require.NoError(t, err)
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	return string(body)
}
