package caddymodule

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

// A consoleMount is one way through a server's routes to a console. Its paths have no slash at the end.
type consoleMount struct {
	// host is empty if any will do.
	host string
	// The page's path is stripped, which the routes take off, and then prefix, which the console sees.
	stripped, prefix string
	// invoked is the named routes on the way.
	invoked []string
}

// mountsIn returns the ways through routes to h, for a request that has come as far as outer.
func (h *Console) mountsIn(server *caddyhttp.Server, routes caddyhttp.RouteList, outer consoleMount) (mounts []consoleMount) {
	for _, route := range routes {
		for _, mount := range outer.matching(route) {
			for _, handler := range route.Handlers {
				switch handler := handler.(type) {
				case *Console:
					if handler == h {
						mounts = append(mounts, mount)
					}
				case *rewrite.Rewrite:
					mount = mount.without(handler.StripPathPrefix)
				case *caddyhttp.Subroute:
					mounts = append(mounts, h.mountsIn(server, handler.Routes, mount)...)
				case *caddyhttp.Invoke:
					named := server.NamedRoutes[handler.Name]
					if named != nil && !slices.Contains(mount.invoked, handler.Name) {
						inner := mount
						inner.invoked = append(slices.Clone(mount.invoked), handler.Name)
						mounts = append(mounts, h.mountsIn(server, caddyhttp.RouteList{*named}, inner)...)
					}
				}
			}
			if len(route.MatcherSets) == 0 {
				outer = mount // Every request passes this route's rewrites on its way to the next.
			}
		}
	}
	return mounts
}

// matching returns m once for each path that route matches, with the first of its hosts.
func (m consoleMount) matching(route caddyhttp.Route) (mounts []consoleMount) {
	if len(route.MatcherSets) == 0 {
		return []consoleMount{m}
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
func (m consoleMount) without(strip string) consoleMount {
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

// A consolePage is where a browser finds a console.
type consolePage struct {
	URL string `json:"url"`
	// Socket is the Unix socket behind which URL is, if the server has no port.
	Socket string `json:"socket,omitempty"`
}

// pagesOf returns the page of each mount, at the first address of a server that has started.
func pagesOf(ctx caddy.Context, server *caddyhttp.Server, mounts []consoleMount) (pages []consolePage) {
	var listen caddy.NetworkAddress
	if len(server.Listen) > 0 {
		listen, _ = caddy.ParseNetworkAddress(server.Listen[0]) // Caddy is listening on it.
	}
	scheme, usualPort := "http", uint(caddyhttp.DefaultHTTPPort)
	if len(server.TLSConnPolicies) > 0 && listen.StartPort != plainPort(ctx) {
		scheme, usualPort = "https", caddyhttp.DefaultHTTPSPort
	}
	var socket string
	if listen.IsUnixNetwork() {
		socket = listen.Host
	}
	for _, mount := range mounts {
		// A wildcard stands for any one label.
		named := strings.ReplaceAll(caddy.NewReplacer().ReplaceAll(mount.host, ""), "*", "console")
		port := strconv.FormatUint(uint64(cmp.Or(listen.StartPort, usualPort)), 10)
		host := strings.TrimSuffix(net.JoinHostPort(cmp.Or(named, localHost(listen)), port), ":"+strconv.FormatUint(uint64(usualPort), 10))
		page := url.URL{Scheme: scheme, Host: host, Path: mount.stripped + mount.prefix + "/"}
		pages = append(pages, consolePage{URL: page.String(), Socket: socket})
	}
	return pages
}

// plainPort is the one on which Caddy never serves TLS.
func plainPort(ctx caddy.Context) uint {
	app, _ := ctx.AppIfConfigured("http")
	if app, ok := app.(*caddyhttp.App); ok && app.HTTPPort != 0 {
		return uint(app.HTTPPort)
	}
	return caddyhttp.DefaultHTTPPort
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
