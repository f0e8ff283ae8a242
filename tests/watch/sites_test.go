package watch_test

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestWatchWorksOverInternalTLS(t *testing.T) {
	t.Parallel()
	etcd, addr := rig.StartEtcd(t), rig.Addr(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{etcd.Addr},
		Sites:     fmt.Sprintf("https://%s {\ntls internal\netcd_proxy\n}", addr),
	})
	root, err := os.ReadFile(filepath.Join(proxy.DataDir, "pki", "authorities", "local", "root.crt"))
	require.NoError(t, err)
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	require.True(t, config.RootCAs.AppendCertsFromPEM(root))
	rig.Eventually(t, "the site's certificate", func() bool {
		conn, err := tls.Dial("tcp", addr, config)
		return err == nil && conn.Close() == nil
	})

	requireServesWatch(dial(t, addr, grpc.WithTransportCredentials(credentials.NewTLS(config))))
}

func TestNamedClustersStayApart(t *testing.T) {
	t.Parallel()
	first, second, addr := rig.StartEtcd(t), rig.StartEtcd(t), rig.Addr(t)
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{first.Addr},
		Global:    fmt.Sprintf("etcd second {\nendpoints %s\n}", second.Addr),
		Sites:     fmt.Sprintf("http://%s {\netcd_proxy {\ncluster second\n}\n}", addr),
	})
	awaitReady(t, addr)
	onFirst := dial(t, proxy.Addr).watch().create(&create{Key: []byte("k")})
	onSecond := dial(t, addr).watch().create(&create{Key: []byte("k")})

	dial(t, first.Addr).put("k", "first 1")
	dial(t, second.Addr).put("k", "second 1")
	dial(t, proxy.Addr).put("k", "first 2")
	dial(t, addr).put("k", "second 2")

	for name, w := range map[string]stream{"first": onFirst, "second": onSecond} {
		for i, ev := range w.events(2) {
			require.Equal(t, fmt.Sprint(name, " ", i+1), string(ev.Kv.Value))
		}
	}
}
