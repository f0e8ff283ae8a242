package faults

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// onEachServer runs a test with the listener wrapper, and without.
func onEachServer(t *testing.T, test func(t *testing.T, goServer bool)) {
	for name, goServer := range map[string]bool{"wrapper": false, "go": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, goServer)
		})
	}
}

func requireNoKeys(t *testing.T, etcd *clientv3.Client, prefix string) {
	t.Helper()
	stored, err := etcd.Get(rig.Bounded(t), prefix, clientv3.WithPrefix(), clientv3.WithCountOnly())
	require.NoError(t, err)
	require.Zero(t, stored.Count, "keys under %s", prefix)
}

func TestNoClientNoticesAReloadThatFailsOnATakenPort(t *testing.T) {
	t.Parallel()
	onEachServer(t, func(t *testing.T, goServer bool) {
		proxy, direct := proxied(t, rig.ProxyOptions{GoServer: goServer})
		taken, err := net.Listen("tcp", rig.Addr(t))
		require.NoError(t, err)
		defer func() { require.NoError(t, taken.Close()) }()
		bad := proxy.Options
		bad.Handler, bad.Sites = "namespace /rejected/", siteSaying(taken.Addr().String(), "never")
		// Caddy starts servers in any order. These put some time between the proxy's and the failure.
		for range 30 {
			bad.Sites += siteSaying(rig.Addr(t), "briefly")
		}

		f := follow(t, proxy.Addr)
		write(t, direct)
		var clients sync.WaitGroup
		stop := make(chan struct{})
		for range 4 {
			kv := pb.NewKVClient(rig.Conn(t, proxy.Addr))
			put := func() bool {
				_, err := kv.Put(t.Context(), &pb.PutRequest{Key: []byte("key")})
				return assert.NoError(t, err)
			}
			put()
			clients.Go(func() {
				for put() {
					select {
					case <-stop:
						return
					default:
					}
				}
			})
		}
		for range 15 {
			assert.ErrorContains(t, proxy.Reconfigure(bad), "address already in use")
		}
		close(stop)
		clients.Wait()
		requireNoKeys(t, direct, "/rejected/")
		f.advance()
		f.requireAll(direct)
	})
}

// holdAReload loads the running config with some of its JSON replaced, and calls during while all
// of that config's ports are open. Caddy then rejects it, for want of a further config to fetch.
func holdAReload(t *testing.T, proxy *rig.Proxy, changes *strings.Replacer, during func()) {
	held, release := make(chan struct{}), make(chan struct{})
	source := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		close(held)
		<-release
		w.WriteHeader(http.StatusNotFound)
	}))
	defer source.Close()
	_, running := proxy.Get("/config/")
	require.NotEqual(t, running, changes.Replace(running))
	var config map[string]map[string]any
	require.NoError(t, json.Unmarshal([]byte(changes.Replace(running)), &config))
	config["admin"]["config"] = map[string]any{"load": map[string]any{"module": "http", "url": source.URL}}
	text, err := json.Marshal(config)
	require.NoError(t, err)

	outcome := make(chan string, 1)
	go func() {
		resp, err := http.Post("http://"+proxy.Admin+"/load", "application/json", strings.NewReader(string(text)))
		if err != nil {
			outcome <- err.Error()
			return
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body) // A part of it fails the comparison.
		outcome <- string(body)
	}()
	select {
	case <-held:
	case early := <-outcome:
		require.Fail(t, "the load ended early", early)
	}
	func() {
		defer close(release)
		during()
	}()
	require.Contains(t, <-outcome, "loading dynamic config")
}

func TestTheRunningConfigServesUntilAReloadIsAccepted(t *testing.T) {
	t.Parallel()
	onEachServer(t, func(t *testing.T, goServer bool) {
		web, secure, moved, opened := rig.Addr(t), rig.Addr(t), rig.Addr(t), rig.Addr(t)
		authority := rig.NewAuthority(t)
		pair := authority.Issue("app")
		etcd := rig.StartEtcd(t)
		direct := etcd.Client()
		proxy := rig.StartProxy(t, rig.ProxyOptions{
			Endpoints: []string{etcd.Addr}, GoServer: goServer, Handler: "max_streams 77\n" + block("limit", "calls 99999"),
			Sites: block("http://"+web, "@no path /never", "abort @no", "etcd_watch /config /running/", block("etcd_discovery", "public_url http://running.test"), "etcd_console") +
				block("http://"+moved, block("etcd_proxy", "namespace /running/")) +
				block("https://"+secure, "tls "+pair.Cert+" "+pair.Key, block("etcd_proxy", "max_streams 88")),
		})
		rig.Must(t)(direct.Put(rig.Bounded(t), "/running/key", "value"))
		rig.Must(t)(direct.Put(rig.Bounded(t), "a", "value"))
		write(t, direct)
		connected := rig.Conn(t, proxy.Addr)
		followers := []*follower{open(t.Context(), t, connected, wholePrefix(0)).read()}

		var waiting sync.WaitGroup
		holdAReload(t, proxy, strings.NewReplacer(
			`"max_streams":77`, `"max_streams":1,"namespace":"/rejected/"`, `"calls":99999`, `"calls":1`, `"max_streams":88`, `"namespace":"/rejected/","read_only":true`,
			"running", "rejected", `"/never"`, `"/"`, etcd.Addr, rig.Addr(t), moved, opened,
		), func() {
			waiting.Go(func() {
				code, body := fetch(t, nil, "http://"+opened+"/v3/kv/range")
				assert.Contains(t, []int{http.StatusServiceUnavailable, aborted}, code, "a port that only the rejected config has: %s", body)
			})
			// The kernel shares new connections between the two configs.
			for i := range 8 {
				for _, conn := range []pb.KVClient{pb.NewKVClient(connected), pb.NewKVClient(rig.Conn(t, proxy.Addr))} {
					rig.Must(t)(conn.Put(rig.Bounded(t), &pb.PutRequest{Key: fmt.Appendf(nil, "key%d", i)}))
				}
				followers = append(followers, follow(t, proxy.Addr), open(t.Context(), t, connected, wholePrefix(0)).read())
				for path, want := range map[string]string{"/config": "/running/key", "/new": "http://running.test/", "/": "<html"} {
					code, body := fetch(t, nil, "http://"+web+path)
					require.Equal(t, http.StatusOK, code, body)
					require.Contains(t, body, want)
				}
				_, body := fetch(t, authority.Trusting(), "https://"+secure+"/v3/kv/range")
				require.Contains(t, body, `"count":"1"`)
			}
		})
		waiting.Wait()
		requireNoKeys(t, direct, "/rejected/")
		for _, f := range followers {
			f.advance()
			f.requireAll(direct)
		}
		for range 20 {
			rig.Must(t)(pb.NewKVClient(connected).Put(rig.Bounded(t), &pb.PutRequest{Key: []byte("key")}))
		}
	})
}
