//go:build interop

package interop

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestConsoleShowsATenantsCertificateNoKey(t *testing.T) {
	c := openConsole(t, false, "")
	putAll(t, rig.Client(t, c.proxy.Addr), "/key", secretValue)
	ca, site := rig.NewAuthority(t), rig.Addr(t)
	server, options := ca.Issue("server"), c.proxy.Options
	options.Sites = fmt.Sprintf(`https://etcd.test:%s {
		tls %s %s {
			client_auth {
				trust_pool file %s
			}
		}
		@oncall vars {tls_client_subject} CN=ann
		vars @oncall http.auth.user.id {tls_client_subject}
		etcd_console
		etcd_proxy
	}`, rig.Port(site), server.Cert, server.Key, ca.File)
	require.NoError(t, c.proxy.Reconfigure(options))

	// Headless Chromium picks a certificate only by a policy for the whole machine, so a relay presents it.
	withCertificate := func(name string) *consoleSite {
		transport := &http.Transport{TLSClientConfig: ca.Trusting(ca.Issue(name))}
		transport.TLSClientConfig.ServerName = "etcd.test"
		relay := httptest.NewServer(&httputil.ReverseProxy{Transport: transport, Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(&url.URL{Scheme: "https", Host: site})
			r.Out.Host = "etcd.test"
		}})
		t.Cleanup(relay.Close)
		t.Cleanup(relay.CloseClientConnections)
		return c.window(relay.URL + "/#/key?key=/key")
	}
	tenant := withCertificate("tenant")
	tenant.shows(t, "pre", "caddy etcd console")
	tenant.hasNoSecret()
	require.Equal(t, "403", tenant.eval(t, `fetch("api/key?key=/key").then(reply => reply.status)`))
	withCertificate("ann").shows(t, "pre.value", secretValue)
}
