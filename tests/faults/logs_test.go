package faults

import (
	"net/http"
	"path"
	"strings"
	"testing"

	"github.com/quic-go/quic-go/http3"
	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestNoTokenReachesCaddysLogs(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t, "--bcrypt-cost=4")
	rig.EnableAuth(t, etcd.Client(), "secret")
	login, err := etcd.Client().Authenticate(rig.Bounded(t), "root", "secret")
	require.NoError(t, err)
	authority, addr := rig.NewAuthority(t), rig.Addr(t)
	_, port, _ := strings.Cut(addr, ":")
	pair := authority.Issue("server")
	common := "log\ntls " + pair.Cert + " " + pair.Key
	proxy := rig.StartProxy(t, rig.ProxyOptions{
		Endpoints: []string{etcd.Addr}, Cluster: "username root\npassword secret",
		Global: "debug\n" + block("servers", "protocols h1 h2 h3", "log_credentials"),
		Sites: block("&(ask)", block("forward_auth "+yesServer(t), "uri /")) +
			block("https://"+addr, common, "@refused header X-Refuse yes", "invoke ask", "error @refused 500",
				block("handle_path /discovery/*", "etcd_discovery"), block("handle_path /etcd/*", "etcd_proxy")) +
			block("https://etcd.test:"+port, common, "respond other"),
	})
	quic := &http3.Transport{TLSClientConfig: authority.Trusting()}
	defer func() { require.NoError(t, quic.Close()) }()

	secrets := []string{login.Token}
	for _, transport := range []http.RoundTripper{quic, &http.Transport{TLSClientConfig: authority.Trusting(), DisableKeepAlives: true}} {
		code, link := fetchVia(t, transport, "https://"+addr+"/discovery/new")
		require.Equal(t, http.StatusOK, code, link)
		link = strings.TrimSpace(link)
		secrets = append(secrets, path.Base(link)[6:])
		for refuse, want := range map[string]int{"no": http.StatusOK, "yes": http.StatusInternalServerError} {
			for _, header := range []string{"Grpc-Metadata-Token", "Grpc-Metadata-Authorization", "Authorization"} {
				code, body := fetchVia(t, transport, "https://"+addr+"/etcd/v3/kv/range", header, login.Token, "X-Refuse", refuse)
				require.Equal(t, want, code, body)
			}
			code, body := fetchVia(t, transport, link, "Referer", link, "X-Refuse", refuse)
			require.Equal(t, want, code, body)
		}
	}
	const othersPath = "/0123456789abcdef0123456789abcdef"
	code, _ := fetch(t, authority.Trusting(), "https://"+addr+othersPath, "Host", "etcd.test")
	require.Equal(t, http.StatusOK, code)

	require.NoError(t, quic.Close())
	require.NoError(t, proxy.Stop())
	log := proxy.Log()
	for _, shown := range []string{"HTTP/3.0", "handled request", "http.log.error", "rewrote request", "upstream roundtrip", othersPath} {
		require.True(t, strings.Contains(log, shown), "the log lacks %s", shown)
	}
	for line := range strings.Lines(log) {
		for _, secret := range secrets {
			require.NotContains(t, line, secret)
		}
	}
}
