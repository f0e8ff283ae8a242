package site

import (
	"cmp"
	"net"
	"net/netip"
	"net/url"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// A mount is one way through a server's routes to a handler that serves pages. Its paths have no slash at the end.
type mount struct {
	// host is empty if any will do.
	host string
	// The page's path is stripped, which the routes take off, and then prefix, which the handler sees.
	stripped, prefix string
}

// Prefixes returns the paths under which the handler's pages are, as it sees them.
func (s *Site) Prefixes() (prefixes []string) {
	for _, m := range s.mounts {
		prefixes = append(prefixes, m.prefix)
	}
	return prefixes
}

// mountsOf follows each way to a handler.
func (c *serverConfig) mountsOf(handler caddy.Module) (mounts []mount) {
	for _, w := range waysTo(handler, c.Routes) {
		mounts = append(mounts, mount{}.after(flattener{}.way(w))...)
	}
	return mounts
}

// after returns what becomes of m in some steps: one mount for each path that they match, with the
// first of their hosts.
func (m mount) after(steps []step) (mounts []mount) {
	if len(steps) == 0 {
		return []mount{m}
	}
	first, rest := steps[0], steps[1:]
	if !first.Entered || len(first.Match) == 0 {
		strip, _ := first.Handler["strip_path_prefix"].(string)
		return m.without(strip).after(rest)
	}
	for _, set := range first.Match {
		narrowed, patterns := m, stringsIn(set["path"])
		if hosts := hostPatterns(set["host"]); len(hosts) > 0 {
			narrowed.host = hosts[0]
		}
		if len(patterns) == 0 {
			patterns = []string{m.prefix}
		}
		for _, pattern := range patterns {
			narrowed.prefix = strings.ToLower(strings.TrimRight(pattern, "/*"))
			// A wider matcher inside a narrower one lets nothing more in.
			if hasPrefixFold(m.prefix, narrowed.prefix) {
				narrowed.prefix = m.prefix
			}
			mounts = append(mounts, narrowed.after(rest)...)
		}
	}
	return mounts
}

// without returns m after a rewrite that strips a prefix, which may be empty.
func (m mount) without(strip string) mount {
	strip = strings.Trim(strip, "/")
	if strip == "" {
		return m
	}
	strip = "/" + strip
	switch {
	case hasPrefixFold(m.prefix, strip):
		m.stripped, m.prefix = m.stripped+strip, m.prefix[len(strip):]
	case hasPrefixFold(strip, m.prefix):
		m.stripped, m.prefix = m.stripped+strip, ""
	}
	return m
}

// hasPrefixFold ignores case, as Caddy's path matcher does.
func hasPrefixFold(s, prefix string) bool {
	return len(s) >= len(prefix) && strings.EqualFold(s[:len(prefix)], prefix)
}

// A Page is where a browser finds a handler.
type Page struct {
	URL string
	// Socket is the Unix socket behind which URL is, if the server has no port.
	Socket string
}

// Pages returns the page of each mount, at the first address of a server that has started.
func (s *Site) Pages() (pages []Page) {
	listen := s.listen[0]
	scheme, usualPort := "http", uint(caddyhttp.DefaultHTTPPort)
	if s.Secure() && listen.StartPort != s.server.httpPort {
		scheme, usualPort = "https", caddyhttp.DefaultHTTPSPort
	}
	var socket string
	if listen.IsUnixNetwork() {
		socket = listen.Host
	}
	for _, m := range s.mounts {
		// A wildcard stands for any one label.
		named := strings.ReplaceAll(caddy.NewReplacer().ReplaceAll(m.host, ""), "*", "console")
		port := strconv.FormatUint(uint64(cmp.Or(listen.StartPort, usualPort)), 10)
		host := strings.TrimSuffix(net.JoinHostPort(cmp.Or(named, localHost(listen)), port), ":"+strconv.FormatUint(uint64(usualPort), 10))
		page := url.URL{Scheme: scheme, Host: host, Path: m.stripped + m.prefix + "/"}
		pages = append(pages, Page{URL: page.String(), Socket: socket})
	}
	return pages
}

// localHost is the host at which this machine reaches a listener.
func localHost(listen caddy.NetworkAddress) string {
	addr, _ := netip.ParseAddr(listen.Host)
	switch {
	case listen.IsUnixNetwork() || listen.IsFdNetwork():
		return "localhost"
	case listen.Host != "" && !addr.IsUnspecified():
		return listen.Host
	case listen.Network == "tcp6":
		return "::1"
	}
	return "127.0.0.1"
}
