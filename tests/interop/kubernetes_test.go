//go:build interop

package interop

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestKubernetesRunsOnTheProxy(t *testing.T) {
	onEachKubernetesSetting(t, func(t *testing.T, etcd *rig.Etcd, proxy *rig.Proxy) {
		kube := startAPIServer(t, "http://"+proxy.Addr)

		// ConfigMaps come from the watch cache. For Secrets, each read and watch
		// reaches the proxy.
		for _, resource := range []string{"configmaps", "secrets"} {
			t.Run("a watch sees each write to "+resource, func(t *testing.T) {
				checkWritesAreWatched(t, kube, kube.namespace(t, "writes-"+resource)+"/"+resource)
			})
			t.Run("pages of "+resource+" are one snapshot", func(t *testing.T) {
				checkPagesAreOneSnapshot(t, kube, kube.namespace(t, "pages-"+resource)+"/"+resource)
			})
		}

		t.Run("a NotOlderThan list reaches a revision of another resource", func(t *testing.T) {
			configMaps, revision := leaveCacheBehind(t, kube, "not-older")
			list := kube.get(t, configMaps+"?resourceVersionMatch=NotOlderThan&resourceVersion="+revision)
			require.Equal(t, []string{"quiet"}, list.names())
			require.Equal(t, revision, list.Metadata.ResourceVersion)
		})

		t.Run("a consistent list comes from the watch cache", func(t *testing.T) {
			configMaps, _ := leaveCacheBehind(t, kube, "consistent")
			before, _ := kube.consistentReads(t)
			require.Equal(t, []string{"quiet"}, kube.get(t, configMaps).names())
			fromCache, fellBack := kube.consistentReads(t)
			require.Greater(t, fromCache, before)
			require.Zero(t, fellBack)
		})

		t.Run("etcd holds one watch", func(t *testing.T) {
			require.Greater(t, proxy.Metric("caddy_etcd_watches"), 40.0)
			require.Equal(t, 1.0, etcd.Metric("etcd_debugging_mvcc_watcher_total"))
		})
	})
}

func TestKubernetesIsKnownByItsCertificate(t *testing.T) {
	serverCert, serverKey, roots := rig.SelfSigned(t, "server")
	issuerCert, issuerKey, _ := rig.SelfSigned(t, "root")
	kubeCert, kubeKey, _ := rig.SelfSigned(t, "kube-apiserver")
	rootPair, err := tls.LoadX509KeyPair(issuerCert, issuerKey)
	require.NoError(t, err)
	etcd := rig.Cluster(t, 1, rig.EtcdOptions{
		ClientTLS: &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{rootPair}},
		Flags:     []string{"--client-cert-auth", "--trusted-ca-file=" + issuerCert, "--cert-file=" + serverCert, "--key-file=" + serverKey},
	}).Members[0]
	rig.EnableAuth(t, etcd.Client(), "secret", rig.NewUser("kube-apiserver", "secret", rig.ReadWrite("/registry/")))

	for name, identity := range map[string]string{"issuer": "issuer " + issuerCert + " " + issuerKey, "password": "username kube-apiserver\npassword secret"} {
		t.Run(name, func(t *testing.T) {
			addr := rig.Addr(t)
			port := rig.Port(addr)
			proxy := rig.StartProxy(t, rig.ProxyOptions{
				Endpoints: []string{etcd.Addr},
				Cluster:   fmt.Sprintf("tls {\nca %s\ncert %s\nkey %s\n}", serverCert, issuerCert, issuerKey),
				Global:    "servers {\nstrict_sni_host insecure_off\n}",
				Sites: fmt.Sprintf("https://:%s {\ntls %s %s {\nclient_auth {\ntrust_pool file %s\n}\n}\netcd_proxy {\nidentity kube-* {\n%s\n}\n}\n}",
					port, serverCert, serverKey, kubeCert, identity),
			})
			kube := startAPIServer(t, "https://"+addr, "--etcd-cafile="+serverCert, "--etcd-certfile="+kubeCert, "--etcd-keyfile="+kubeKey)
			for _, resource := range []string{"configmaps", "secrets"} {
				checkWritesAreWatched(t, kube, kube.namespace(t, name+"-"+resource)+"/"+resource)
			}
			require.Greater(t, proxy.Metric("caddy_etcd_watches"), 40.0)
			require.Zero(t, proxy.Metric(`caddy_etcd_watch_cancels_total{reason="denied"}`))
		})
	}
}

func TestKubernetesCompactsThroughTheProxy(t *testing.T) {
	onEachKubernetesSetting(t, func(t *testing.T, _ *rig.Etcd, proxy *rig.Proxy) {
		kube := startAPIServer(t, "http://"+proxy.Addr, "--etcd-compaction-interval=1s")
		namespace := kube.namespace(t, "compaction")
		secrets, configMaps := namespace+"/secrets", namespace+"/configmaps"
		next := kube.watch(t, configMaps, kube.get(t, configMaps).Metadata.ResourceVersion)
		old := kube.create(t, secrets, "first").Metadata.ResourceVersion
		last := kube.create(t, secrets, "second").Metadata.ResourceVersion

		// A watch after old starts at last, so that must be gone too.
		for _, revision := range []string{old, last} {
			rig.Eventually(t, "revision "+revision+" to be compacted", func() bool {
				status, reply := kube.call(t, http.MethodGet, secrets+"?resourceVersionMatch=Exact&resourceVersion="+revision, nil)
				require.Contains(t, []int{http.StatusOK, http.StatusGone}, status, reply.Message)
				return status == http.StatusGone
			})
		}

		// The mirror may compact a moment after etcd, and until then it replays.
		rig.Eventually(t, "a watch from a compacted revision to be refused", func() bool {
			kind, object := kube.watch(t, secrets, old)()
			if kind == "ERROR" {
				require.Contains(t, object.Message, "too old")
				return true
			}
			require.Equal(t, "second", object.Metadata.Name)
			return false
		})
		require.Equal(t, []string{"first", "second"}, kube.get(t, secrets).names())

		created := kube.create(t, configMaps, "later")
		kind, object := next()
		require.Equal(t, "ADDED", kind, object.Message)
		require.Equal(t, created, object)
	})
}

// This shows that the lists above depend on progress requests, which grpc-proxy drops.
func TestGRPCProxyStallsKubernetesLists(t *testing.T) {
	kube := startAPIServer(t, "http://"+rig.StartGRPCProxy(t, []string{rig.StartEtcd(t).Addr}).Addr)
	configMaps, revision := leaveCacheBehind(t, kube, "stalled")

	refusal := kube.expect(t, http.StatusGatewayTimeout, http.MethodGet, configMaps+"?resourceVersionMatch=NotOlderThan&resourceVersion="+revision, nil)
	require.Contains(t, refusal.Message, "Too large resource version")

	_, before := kube.consistentReads(t)
	require.Equal(t, []string{"quiet"}, kube.get(t, configMaps).names())
	_, fellBack := kube.consistentReads(t)
	require.Greater(t, fellBack, before)
}

// leaveCacheBehind creates the ConfigMap "quiet" in a new namespace, and returns a
// later revision, which no event will bring to the cache of ConfigMaps.
func leaveCacheBehind(t *testing.T, kube *apiserver, name string) (configMaps, revision string) {
	t.Helper()
	namespace := kube.namespace(t, name)
	configMaps = namespace + "/configmaps"
	// The server writes this one by itself, soon after it starts.
	rig.Eventually(t, "kube-apiserver's own ConfigMap", func() bool {
		return kube.answers(t.Context(), "/api/v1/namespaces/kube-system/configmaps/kube-apiserver-legacy-service-account-token-tracking")
	})
	kube.create(t, configMaps, "quiet")
	return configMaps, kube.create(t, namespace+"/secrets", "unrelated").Metadata.ResourceVersion
}

func checkWritesAreWatched(t *testing.T, kube *apiserver, collection string) {
	start := kube.get(t, collection).Metadata.ResourceVersion
	live := kube.watch(t, collection, start)
	path := collection + "/a"

	created := kube.create(t, collection, "a")
	require.Equal(t, created, kube.get(t, path))
	kube.expect(t, http.StatusConflict, http.MethodPost, collection, &kubeObject{Metadata: kubeMetadata{Name: "a"}})

	edit := created
	edit.Metadata.Labels = map[string]string{"edited": "yes"}
	updated := kube.expect(t, http.StatusOK, http.MethodPut, path, &edit)
	require.Equal(t, edit.Metadata.Labels, updated.Metadata.Labels)
	require.Equal(t, updated, kube.get(t, path))
	kube.expect(t, http.StatusConflict, http.MethodPut, path, &created)

	kube.expect(t, http.StatusOK, http.MethodDelete, path, nil)
	kube.expect(t, http.StatusNotFound, http.MethodGet, path, nil)

	for _, next := range []func() (string, kubeObject){live, kube.watch(t, collection, start)} {
		kind, object := next()
		require.Equal(t, "ADDED", kind)
		require.Equal(t, created, object)
		kind, object = next()
		require.Equal(t, "MODIFIED", kind)
		require.Equal(t, updated, object)
		// A deleted object's content comes from prev_kv.
		kind, object = next()
		require.Equal(t, "DELETED", kind)
		require.Equal(t, updated.Metadata.Labels, object.Metadata.Labels)
	}
}

func checkPagesAreOneSnapshot(t *testing.T, kube *apiserver, collection string) {
	var want []string
	for i := range 10 {
		want = append(want, kube.create(t, collection, fmt.Sprintf("item-%d", i)).Metadata.Name)
	}
	page := kube.get(t, collection+"?limit=3")
	revision, got := page.Metadata.ResourceVersion, page.names()
	require.Len(t, got, 3)

	kube.expect(t, http.StatusOK, http.MethodDelete, collection+"/item-8", nil)
	kube.create(t, collection, "item-late")

	for page.Metadata.Continue != "" {
		page = kube.get(t, collection+"?limit=3&continue="+url.QueryEscape(page.Metadata.Continue))
		require.Equal(t, revision, page.Metadata.ResourceVersion)
		got = append(got, page.names()...)
	}
	require.Equal(t, want, got)
}
