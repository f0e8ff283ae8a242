package site

// A request is checked once, when it arrives, but a stream outlives the config that
// checked it. So a reload has to tell whether the new config would check it in the
// same way.
//
// The rule: all of the config that a request meets before the handler is a guard,
// unless it is known to have no say in who gets through. A handler's guards are
// reduced to a digest, and its streams go on only if the next config has the same.
//
// The invariant is that leaving something out needs a reason, and keeping it needs
// none. A module or field that this code has never heard of is compared as JSON, so
// a gap in what it knows ends a stream needlessly, and never keeps one wrongly.

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
)

// guards is what stands between the requests for one host and a handler.
type guards struct {
	digest [sha256.Size]byte
	// authorities are those that Caddy loaded to verify clients. They are beside the
	// digest because a pool can be compared, but does not list its certificates.
	authorities []*x509.CertPool
}

// unguardingServerFields have no say in who gets through, or are read in detail.
var unguardingServerFields = []string{
	"listen", "routes", "errors", "named_routes", "tls_connection_policies", "listener_wrappers",
	"automatic_https", "logs", "metrics", "protocols", "listen_protocols", "enable_full_duplex",
	"read_timeout", "read_header_timeout", "read_idle_timeout", "read_min_rate", "max_header_bytes",
	"write_timeout", "write_idle_timeout", "write_min_rate", "max_write_chunk",
	"idle_timeout", "keepalive_interval", "keepalive_idle", "keepalive_count",
}

// guardsOf returns the guards of a handler for each host pattern by which it can be
// reached, the most specific first. The pattern "" is any host.
func (c *serverConfig) guardsOf(module caddy.Module) (hosts []string, all []guards, err error) {
	t := c.targetOf(module)
	settings := maps.Clone(c.fields)
	maps.DeleteFunc(settings, func(name string, _ json.RawMessage) bool { return slices.Contains(unguardingServerFields, name) })

	hosts = c.hostsOf(t)
	for _, host := range hosts {
		routes, otherSites := routesFor(host, c.Routes)
		errorRoutes, _ := routesFor(host, c.Errors.Routes)
		// Any of a site's routes may have raised the error that leads to its error routes.
		raised := passedRoute{routeConfig: routeConfig{Handle: []handlerConfig{{Name: "errors", Fields: object{}, Routes: routes}}}}
		var ways [][]step
		for _, way := range slices.Concat(t.waysThrough(routes, nil), t.waysThrough(errorRoutes, []passedRoute{raised})) {
			ways = append(ways, stepsOf(way, t.name, host))
		}
		policies, authorities, err := c.tlsGuards(host, otherSites)
		if err != nil {
			return nil, nil, err
		}
		digest, err := digestOf([]any{settings, c.otherWrappers(), len(c.server.TLSConnPolicies) > 0, policies, ways})
		if err != nil {
			return nil, nil, err
		}
		all = append(all, guards{digest, authorities})
	}
	return hosts, all, nil
}

// hostsOf returns the hosts of the server's routes that lead to t. It has "" in
// place of none.
func (c *serverConfig) hostsOf(t target) (hosts []string) {
	for _, route := range slices.Concat(c.Routes, c.Errors.Routes) {
		if !route.has(t.is) {
			continue
		}
		for _, set := range route.Match {
			hosts = append(hosts, set.hosts()...)
		}
		if len(route.Match) == 0 || slices.ContainsFunc(route.Match, func(set matcherSet) bool { return set["host"] == nil }) {
			hosts = append(hosts, "")
		}
	}
	if len(hosts) == 0 {
		return []string{""}
	}
	fixedLabels := func(host string) int {
		return len(strings.FieldsFunc(host, func(r rune) bool { return r == '.' || r == '*' }))
	}
	slices.SortFunc(hosts, func(a, b string) int { return cmp.Or(fixedLabels(b)-fixedLabels(a), strings.Compare(b, a)) })
	return slices.Compact(hosts)
}

// routesFor returns a server's routes as the requests for host meet them: without
// other sites, whose hosts it returns too, and without the host matchers that they
// pass. A site can thus gain a name, and keep the streams of the names that it had.
func routesFor(host string, all []routeConfig) (routes []routeConfig, otherSites []string) {
	for _, route := range all {
		var sets []matcherSet
		always := len(route.Match) == 0
		for _, set := range route.Match {
			if hosts := set.hosts(); coversHost(hosts, host) {
				set = maps.Clone(set)
				delete(set, "host")
			} else if route.Terminal && len(hosts) > 0 {
				otherSites = append(otherSites, hosts...)
				continue
			}
			sets = append(sets, set)
			always = always || len(set) == 0
		}
		if always {
			sets = nil
		} else if len(sets) == 0 {
			continue
		}
		route.Match = sets
		routes = append(routes, route)
		if always && route.Terminal {
			break
		}
	}
	return routes, otherSites
}

// outsidePlaceholder finds, in JSON, the values that can change while it does not.
var outsidePlaceholder = regexp.MustCompile(`\{(env|file)\.[^{}"]+\}`)

// digestOf hashes a piece of config, and the values of its placeholders.
func digestOf(config any) (digest [sha256.Size]byte, err error) {
	text, err := json.Marshal(config)
	if err != nil {
		return digest, err
	}
	var tree any
	if err := decode(text, &tree); err != nil {
		return digest, err
	}
	// The Caddyfile adapter numbers route groups across all sites, so only which
	// routes share a group is compared.
	groups := map[string]int{}
	eachObject(tree, func(fields object) {
		if name, ok := fields["group"].(string); ok && fields["handle"] != nil {
			groups[name] = cmp.Or(groups[name], len(groups)+1)
			fields["group"] = groups[name]
		}
	})
	parts, replacer := []any{tree}, caddy.NewReplacer()
	for _, escaped := range outsidePlaceholder.FindAllString(string(text), -1) {
		var placeholder string
		if err := json.Unmarshal([]byte(`"`+escaped+`"`), &placeholder); err != nil {
			return digest, err
		}
		parts = append(parts, []byte(replacer.ReplaceKnown(placeholder, "")))
	}
	text, err = json.Marshal(parts)
	return sha256.Sum256(text), err
}
