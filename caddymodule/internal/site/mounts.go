package site

import (
	"cmp"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/rewrite"
)

// A mount is one way through a server's routes to a handler that serves pages. Its paths have no slash at the end.
type mount struct {
	// host is empty if any will do.
	host string
	// The page's path is stripped, which the routes take off, and then prefix, which the handler sees.
	stripped, prefix string
	// invoked is the named routes on the way.
	invoked []string
}

// Prefixes returns the paths under which the handler's pages are, as it sees them.
func (s *Site) Prefixes() (prefixes []string) {
	for _, m := range s.mounts() {
		prefixes = append(prefixes, m.prefix)
	}
	return prefixes
}

// mountsIn returns the ways through routes to the handler, for a request that has come as far as outer.
func (s *Site) mountsIn(routes caddyhttp.RouteList, outer mount) (mounts []mount) {
	for _, route := range routes {
		for _, m := range outer.matching(route) {
			for _, handler := range route.Handlers {
				if module, _ := handler.(caddy.Module); module == s.handler {
					mounts = append(mounts, m)
				}
				switch handler := handler.(type) {
				case *rewrite.Rewrite:
					m = m.without(handler.StripPathPrefix)
				case *caddyhttp.Subroute:
					mounts = append(mounts, s.mountsIn(handler.Routes, m)...)
				case *caddyhttp.Invoke:
					named := s.server.NamedRoutes[handler.Name]
					if named != nil && !slices.Contains(m.invoked, handler.Name) {
						inner := m
						inner.invoked = append(slices.Clone(m.invoked), handler.Name)
						mounts = append(mounts, s.mountsIn(caddyhttp.RouteList{*named}, inner)...)
					}
				}
			}
			if len(route.MatcherSets) == 0 {
				outer = m // Every request passes this route's rewrites on its way to the next.
			}
		}
	}
	return mounts
}

// matching returns m once for each path that route matches, with the first of its hosts.
func (m mount) matching(route caddyhttp.Route) (mounts []mount) {
	if len(route.MatcherSets) == 0 {
		return []mount{m}
	}
	for _, set := range route.MatcherSets {
		narrowed, patterns := m, []string{m.prefix}
		for _, matcher := range set {
			switch matcher := matcher.(type) {
			case *caddyhttp.MatchHost:
				if len(*matcher) > 0 {
					narrowed.host = (*matcher)[0]
				}
			case *caddyhttp.MatchPath:
				patterns = *matcher
			}
		}
		for _, pattern := range patterns {
			narrowed.prefix = strings.TrimRight(pattern, "/*")
			// A wider matcher inside a narrower one lets nothing more in.
			if hasPrefixFold(m.prefix, narrowed.prefix) {
				narrowed.prefix = m.prefix
			}
			mounts = append(mounts, narrowed)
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
	for _, m := range s.mounts() {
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
