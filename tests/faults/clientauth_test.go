package faults

import (
	"crypto/tls"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// withoutStrictSNI is the global option that lets a client greet one site and ask for another.
var withoutStrictSNI = block("servers", "protocols h1 h2 h2c", "strict_sni_host insecure_off")

// greeting returns a client's config that sends name, or none if that is empty.
func greeting(name string, authority *rig.Authority, pairs ...rig.KeyPair) *tls.Config {
	config := authority.Trusting(pairs...)
	config.ServerName, config.InsecureSkipVerify = name, true
	return config
}

func TestAClientCannotGoRoundASitesClientAuth(t *testing.T) {
	t.Parallel()
	etcd := rig.StartEtcd(t, "--bcrypt-cost=4")
	rig.EnableAuth(t, etcd.Client(), "secret")
	proxy := rig.StartProxy(t, rig.ProxyOptions{Endpoints: []string{etcd.Addr}, Cluster: "username root\npassword secret"})
	own, other := rig.NewAuthority(t), rig.NewAuthority(t)
	server, member, stranger := own.Issue("server"), own.Issue("app"), other.Issue("app")
	addr := rig.Addr(t)
	_, port, _ := strings.Cut(addr, ":")
	site := func(host string, trusted *rig.Authority, directives string) string {
		certificate := "tls " + server.Cert + " " + server.Key
		if trusted != nil {
			certificate = block(certificate, block("client_auth", "trust_pool file "+trusted.File))
		}
		return block("https://"+host+":"+port, certificate, directives)
	}
	load := func(sites string) {
		proxy.Change(func(o *rig.ProxyOptions) {
			o.Global, o.Sites = withoutStrictSNI, sites
		})
	}
	expect := func(want int, config *tls.Config, host, path string) {
		t.Helper()
		code, body := fetch(t, config, "https://"+addr+path, "Host", host)
		assert.Equal(t, want, code, "%q asks for %s%s: %s", config.ServerName, host, path, body)
	}
	asRoot := block("etcd_proxy", block("identity app", "username root", "password secret"))
	const misdirected, ranges = http.StatusMisdirectedRequest, "/v3/kv/range"

	for directive, path := range servedPaths {
		if directive == "etcd_proxy" {
			directive = asRoot
		}
		load(site("etcd.test", own, directive) + site("other.test", other, "respond other") + site("", nil, "respond open"))
		expect(http.StatusOK, greeting("etcd.test", own, member), "etcd.test", path)
		expect(misdirected, greeting("", own), "etcd.test", path)
		expect(misdirected, greeting("unknown.test", own), "ETCD.test:1", path)
		expect(misdirected, greeting("other.test", own, stranger), "etcd.test", path)
	}

	// A site without a host is reached under any name, and with another site's greeting.
	load(site("other.test", other, "respond other") + site("", own, asRoot))
	expect(http.StatusOK, greeting("", own, member), addr, ranges)
	expect(http.StatusOK, greeting("etcd.test", own, member), addr, ranges)
	expect(misdirected, greeting("other.test", own, stranger), addr, ranges)

	// A reload that is rejected changes nobody's identity.
	holdAReload(t, proxy, strings.NewReplacer(`"names":["app"]`, `"names":["nobody"]`), func() {
		for range 8 {
			expect(http.StatusOK, greeting("", own, member), addr, ranges)
		}
	})

	// Sites that ask the same need no greeting.
	load(site("etcd.test", own, asRoot) + site("", own, "respond open"))
	expect(http.StatusOK, greeting("", own, member), "etcd.test", ranges)

	// A site that asks for no certificate takes none as an identity.
	load(site("other.test", other, "respond other") + site("", nil, asRoot))
	_, anonymous := fetch(t, greeting("", own), "https://"+addr+ranges)
	_, certified := fetch(t, greeting("other.test", own, stranger), "https://"+addr+ranges)
	assert.Contains(t, anonymous, "user name is empty")
	assert.Equal(t, anonymous, certified)

	// A client sends no name for an IP address, so Caddy asks nobody for a certificate here.
	load(site("127.0.0.1", own, "etcd_proxy"))
	conn := rig.Conn(t, addr, grpc.WithTransportCredentials(credentials.NewTLS(own.Trusting())))
	_, err := pb.NewClusterClient(conn).MemberList(rig.Bounded(t), &pb.MemberListRequest{})
	assert.ErrorContains(t, err, "client_auth that the connection did not pass")
}
