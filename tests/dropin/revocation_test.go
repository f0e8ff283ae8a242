package dropin

import (
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestARevokedCertificateIsRefused(t *testing.T) {
	etcd, ca, addr := newCluster(t, 1).Members[0], rig.NewAuthority(t), rig.Addr(t)
	server, alice, bob := ca.Issue("proxy"), ca.Issue("alice"), ca.Issue("bob")
	list := filepath.Join(t.TempDir(), "revoked.crl")
	replaceFile(t, list, ca.Revoke(bob))
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{etcd.Addr},
		Global:    "servers {\nprotocols h1 h2 h2c\nstrict_sni_host insecure_off\n}",
		Sites: fmt.Sprintf("https://:%s {\ntls %s %s {\nclient_auth {\nmode require_and_verify\ntrust_pool file %s\nverifier etcd_crl %s\n}\n}\netcd_proxy\n}",
			rig.Port(addr), server.Cert, server.Key, ca.File, list),
	})
	admitted := func(pair rig.KeyPair) bool {
		status, _ := get("https://"+addr+"/version", ca.Trusting(pair))
		return status == http.StatusOK
	}
	require.True(t, admitted(alice))
	require.False(t, admitted(bob))

	client := rig.ClientWith(t, clientv3.Config{Endpoints: []string{addr}, TLS: ca.Trusting(alice)})
	require.True(t, (<-client.Watch(rig.Bounded(t), "a", clientv3.WithCreatedNotify())).Created)
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	require.Zero(t, proxy.Metric(`caddy_etcd_watch_cancels_total{reason="stream_closed"}`), "a list that has not changed ends nothing")

	inPEM := func(der []byte) []byte { return pem.EncodeToMemory(&pem.Block{Type: "X509 CRL", Bytes: der}) }
	replaceFile(t, list, slices.Concat(inPEM(ca.Revoke()), inPEM(ca.Revoke(alice))))
	require.False(t, admitted(alice), "a change needs no reload")
	require.True(t, admitted(bob))
	require.NoError(t, proxy.Reconfigure(proxy.Options))
	rig.Eventually(t, "the reload to end the revoked client's watch", func() bool { return proxy.Metric("caddy_etcd_watches") == 0 })

	replaceFile(t, list, slices.Concat(inPEM(ca.Revoke()), inPEM(ca.Revoke(bob))[:100]))
	require.False(t, admitted(bob), "the second list is cut short")
	require.Contains(t, proxy.Log(), "every client certificate is refused")
	replaceFile(t, list, []byte("not a list"))
	require.False(t, admitted(bob))
	require.ErrorContains(t, proxy.Reconfigure(proxy.Options), "does not hold revocation lists")
	require.NoError(t, os.Remove(list))
	require.False(t, admitted(bob))
	replaceFile(t, list, ca.Revoke())
	require.True(t, admitted(bob))
}

func TestARevokedCertificateCannotResumeItsSession(t *testing.T) {
	etcd, ca, addr := newCluster(t, 1).Members[0], rig.NewAuthority(t), rig.Addr(t)
	server, alice := ca.Issue("proxy"), ca.Issue("alice")
	list := filepath.Join(t.TempDir(), "revoked.crl")
	replaceFile(t, list, ca.Revoke())
	startGRPCProxy(t, "--endpoints="+etcd.Addr, "--listen-addr="+addr,
		"--cert-file="+server.Cert, "--key-file="+server.Key, "--trusted-ca-file="+ca.File, "--client-crl-file="+list)
	resuming := ca.Trusting(alice)
	resuming.ClientSessionCache = tls.NewLRUClientSessionCache(1)
	awaitPage(t, "https://"+addr+"/health", resuming, http.StatusOK, "true")

	replaceFile(t, list, ca.Revoke(alice))
	status, body := get("https://"+addr+"/health", resuming)
	require.Zero(t, status, body)
}
