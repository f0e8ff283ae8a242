package site

import (
	"cmp"
	"net"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"golang.org/x/net/idna"
)

// anyHost is the pattern of a site without a host.
const anyHost = ""

// hostPatterns returns a JSON list of host patterns as Caddy compares them.
func hostPatterns(list any) []string {
	patterns := stringsIn(list)
	for i, pattern := range patterns {
		pattern = caddy.NewReplacer().ReplaceKnown(pattern, "")
		if ascii, err := idna.ToASCII(pattern); err == nil {
			pattern = ascii
		}
		patterns[i] = strings.ToLower(pattern)
	}
	return patterns
}

// hosts returns the patterns of a route that matches by host alone, as a Caddyfile's site does.
func (r routeConfig) hosts() []string {
	if len(r.Match) != 1 || len(r.Match[0]) != 1 {
		return nil
	}
	return hostPatterns(r.Match[0]["host"])
}

// covers reports whether one of patterns matches every host that the pattern host does.
func covers(patterns []string, host string) bool {
	return host != anyHost && slices.ContainsFunc(patterns, func(pattern string) bool {
		return slices.EqualFunc(strings.Split(pattern, "."), strings.Split(host, "."), func(p, h string) bool { return p == h || p == "*" })
	})
}

// matchHost returns the index of the first pattern that a name matches, or -1. A pattern with a
// placeholder matches anything.
func matchHost(patterns []string, name string) int {
	return slices.IndexFunc(patterns, func(pattern string) bool {
		return pattern == anyHost || strings.Contains(pattern, "{") || covers([]string{strings.ToLower(pattern)}, strings.ToLower(name))
	})
}

func withoutPort(address string) string {
	host, _, err := net.SplitHostPort(address)
	if err != nil {
		return strings.Trim(address, "[]")
	}
	return host
}

// mostSpecificFirst orders patterns as the Caddyfile orders sites.
func mostSpecificFirst(a, b string) int {
	fixedLabels := func(pattern string) int {
		return len(strings.FieldsFunc(pattern, func(r rune) bool { return r == '.' || r == '*' }))
	}
	return cmp.Or(fixedLabels(b)-fixedLabels(a), strings.Compare(b, a))
}

// siteRoutes returns a server's routes without the sites of other hosts, and without the host
// matchers that this host passes. A site can thus gain a name, and keep the streams of the others.
func siteRoutes(all []routeConfig, host string) (routes []routeConfig) {
	for _, route := range all {
		hosts := route.hosts()
		if covers(hosts, host) {
			route.Match = nil
		} else if route.Terminal && len(hosts) > 0 {
			continue
		}
		routes = append(routes, route)
		if route.Terminal && len(route.Match) == 0 {
			break
		}
	}
	return routes
}

// otherHosts returns the patterns of the sites that siteRoutes leaves out.
func otherHosts(all []routeConfig, host string) (others []string) {
	for _, route := range all {
		if route.Terminal {
			others = append(others, route.hosts()...)
		}
	}
	return slices.DeleteFunc(others, func(other string) bool { return covers([]string{other}, host) })
}
