// Package browser keeps another site's page from using the plugin through a visitor's browser.
//
// A browser reaches addresses that a page's author cannot, and adds the visitor's cookies, password
// and certificate. A page can use that in two ways. It can send a request to another origin: a POST
// of text/plain and a WebSocket need no permission from the server. CheckOrigin refuses those. Or its
// author can point its own name at 127.0.0.1 (DNS rebinding), after which the browser takes the
// server for the page's own, and lets it read too. Then only Host shows it, and checkHost refuses that.
//
// The operator allows an origin with the reply's Access-Control-Allow-Origin header, which an
// earlier handler has set.
package browser

import (
	"errors"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
)

const allowOrigin = "Access-Control-Allow-Origin"

var (
	errOrigin = errors.New(`the request comes from another site's page; to allow that page, add "header Access-Control-Allow-Origin <origin>" to this site`)
	errHost   = errors.New("a browser has reached this loopback address under a name that the config does not have, as after DNS rebinding; " +
		"use localhost or the IP address, or put the name in the site's address")

	sameOrigin http.CrossOriginProtection
)

// Check applies both rules to a request whose GET only reads. The browser itself keeps the
// reply to such a GET from another origin.
func Check(reply http.Header, r *http.Request, configured func(*http.Request) bool) error {
	err := checkHost(reply, r, configured)
	onlyReads := (r.Method == http.MethodGet || r.Method == http.MethodHead) && !upgrades(r)
	if err != nil || onlyReads {
		return err
	}
	return CheckOrigin(reply, r)
}

// CrossOrigin reports whether a browser says that a page of another origin made r, whatever its method.
func CrossOrigin(r *http.Request) bool {
	// The library passes every GET.
	return sameOrigin.Check(&http.Request{Method: http.MethodPost, Host: r.Host, Header: r.Header}) != nil
}

// CheckOrigin refuses a request from a page of another origin, unless the reply's headers allow it.
func CheckOrigin(reply http.Header, r *http.Request) error {
	if !CrossOrigin(r) || allows(reply, r) || hasPlaceholderOrigin(r) {
		return nil
	}
	return errOrigin
}

// checkHost refuses a browser that has come to a loopback address under a name that anybody
// may own. configured reports whether the operator has named the request's host.
func checkHost(reply http.Header, r *http.Request, configured func(*http.Request) bool) error {
	// With TLS the browser has checked the name against the certificate.
	if r.TLS != nil || !fromBrowser(r) || !reachedLoopback(r) {
		return nil
	}
	host := url.URL{Host: r.Host}
	_, err := netip.ParseAddr(host.Hostname())
	needsNoDNS := err == nil || isLoopback(r.Host)
	// A page sends no Origin with a GET of its own site, which may be behind a relay that has TLS.
	_, allowedHost, _ := strings.Cut(reply.Get(allowOrigin), "://")
	isAllowedOrigin := allowedHost != "" && strings.EqualFold(allowedHost, r.Host)
	if needsNoDNS || isAllowedOrigin || allows(reply, r) || configured(r) {
		return nil
	}
	return errHost
}

// isLoopback reports whether a host, with or without a port, means this machine whatever DNS says.
func isLoopback(hostPort string) bool {
	u := url.URL{Host: hostPort}
	host := strings.TrimSuffix(strings.ToLower(u.Hostname()), ".")
	addr, err := netip.ParseAddr(host)
	if err == nil {
		return addr.IsLoopback()
	}
	return host == "localhost" || strings.HasSuffix(host, ".localhost")
}

func reachedLoopback(r *http.Request) bool {
	local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	return ok && local.IP.IsLoopback()
}

func upgrades(r *http.Request) bool { return r.Header["Upgrade"] != nil }

// allows reports whether the operator has allowed r's origin. As in CORS, "*" does not cover the
// visitor's credentials.
func allows(reply http.Header, r *http.Request) bool {
	allowed := reply.Get(allowOrigin)
	if allowed == "*" {
		return !hasVisitorCredential(r)
	}
	return allowed != "" && allowed == r.Header.Get("Origin")
}

// hasVisitorCredential reports whether r has a credential that a browser adds by itself. An etcd token,
// which has no scheme or Bearer, can only come from the page.
func hasVisitorCredential(r *http.Request) bool {
	scheme, _, hasScheme := strings.Cut(r.Header.Get("Authorization"), " ")
	password := hasScheme && !strings.EqualFold(scheme, "Bearer")
	certificate := r.TLS != nil && len(r.TLS.PeerCertificates) > 0
	return password || certificate || r.Header["Cookie"] != nil
}

// hasPlaceholderOrigin is true of the WebSocket libraries that must send an origin, and give localhost.
func hasPlaceholderOrigin(r *http.Request) bool {
	if !upgrades(r) || hasBrowserHeaders(r) || hasVisitorCredential(r) {
		return false
	}
	origin, err := url.Parse(r.Header.Get("Origin"))
	return err == nil && isLoopback(origin.Host)
}

func fromBrowser(r *http.Request) bool {
	return hasBrowserHeaders(r) || r.Header["Origin"] != nil && !hasPlaceholderOrigin(r)
}

// hasBrowserHeaders has little to go by: to a name without TLS, a browser sends no Sec-Fetch headers,
// and no Origin with a GET of the page's own site. Some browsers let a page replace User-Agent too. But
// a page can only change Accept-Language, and not leave it out. Node's fetch sends that as well, and
// is known by a Sec-Fetch-Mode with no Sec-Fetch-Site, which no page can set.
func hasBrowserHeaders(r *http.Request) bool {
	if r.Header["Sec-Fetch-Site"] != nil || strings.HasPrefix(r.UserAgent(), "Mozilla/") {
		return true
	}
	return r.Header["Accept-Language"] != nil && r.Header["Sec-Fetch-Mode"] == nil
}
