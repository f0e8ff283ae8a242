package site

// Caddy asks for a certificate by the name in the TLS greeting, and picks the site by the request's
// host. With "strict_sni_host insecure_off" the two can differ: a client greets another site, or
// dials an IP address and greets none, and then asks for a site whose client_auth it never met. So
// the plugin's handlers compare the client_auth that the connection passed with their site's.

import (
	"cmp"
	"crypto/tls"
	"net"
	"net/http"
	"net/netip"
	"reflect"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// noSitesName gets the policy that a site without a host has.
const noSitesName = "no.site.invalid"

var wrongClientAuth = answer(http.StatusMisdirectedRequest, "this site has a client_auth that the connection did not pass, because its TLS "+
	"server name is not the site's host; dial that name, or remove the host from the site's address to serve clients that dial an IP address")

// clientAuths tells which client_auth a TLS server name leads to.
type clientAuths struct {
	// choose is Caddy's own choice among the server's policies.
	choose func(*tls.ClientHelloInfo) (*tls.Config, error)
	// of has the JSON of each policy's client_auth, or nil.
	of map[*tls.Config]any
}

// readClientAuths returns nil if the server name can make no difference.
func (s *loadedServer) readClientAuths(ctx caddy.Context) *clientAuths {
	config, err := s.config()
	strict := s.StrictSNIHost != nil && *s.StrictSNIHost
	if strict || err != nil { // With an error, the handlers serve nothing.
		return nil
	}
	auths, differ := map[*tls.Config]any{}, false
	for i, policy := range s.TLSConnPolicies {
		if i < len(config.TLSPolicies) {
			auths[policy.TLSConfig] = config.TLSPolicies[i][clientAuthField]
		}
		differ = differ || !reflect.DeepEqual(auths[policy.TLSConfig], auths[s.TLSConnPolicies[0].TLSConfig])
	}
	if !differ {
		return nil
	}
	return &clientAuths{choose: s.TLSConnPolicies.TLSConfig(ctx).GetConfigForClient, of: auths}
}

// refusalOf returns what answers r if it has avoided the client_auth of the site with this host
// pattern, or else nil. If the site has none, r loses a certificate that another site verified.
func (a *clientAuths) refusalOf(r *http.Request, host string, otherHosts []string) caddyhttp.Handler {
	if a == nil || r.TLS == nil {
		return nil
	}
	greeted := r.TLS.ServerName
	names := []string{withoutPort(r.Host)}
	greetedAnother := matchHost([]string{host}, greeted) < 0 || covers(otherHosts, strings.ToLower(greeted))
	if greetedAnother {
		names = append(names, cmp.Or(host, noSitesName))
	}
	passed := a.at(r, greeted)
	for _, name := range names {
		wanted := a.at(r, name)
		switch {
		case reflect.DeepEqual(wanted, passed):
		case wanted != nil:
			return wrongClientAuth
		case greetedAnother:
			anonymous := *r.TLS
			anonymous.PeerCertificates, anonymous.VerifiedChains = nil, nil
			r.TLS = &anonymous
		}
	}
	return nil
}

// at returns the client_auth that r's client would have met, had it greeted name.
func (a *clientAuths) at(r *http.Request, name string) any {
	local, _ := r.Context().Value(http.LocalAddrContextKey).(net.Addr)
	remote, _ := netip.ParseAddrPort(r.RemoteAddr)
	config, err := a.choose(&tls.ClientHelloInfo{ServerName: name, Conn: endpoints{local: local, remote: net.TCPAddrFromAddrPort(remote)}})
	if err != nil {
		return nil // No policy takes that name, so none asks anything of it.
	}
	return a.of[config]
}

// endpoints is as much of a connection as the matchers of TLS policies use.
type endpoints struct {
	net.Conn
	local, remote net.Addr
}

func (e endpoints) LocalAddr() net.Addr  { return e.local }
func (e endpoints) RemoteAddr() net.Addr { return e.remote }
