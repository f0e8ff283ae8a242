package site

// A request is checked once, when it arrives, but a stream outlives the config that checked it. So
// a reload has to tell whether the new config would check it in the same way.
//
// All that stands before a handler in its site counts as a guard, less a short list of harmless
// handlers. With the server's fields and TLS policies, that is reduced to a digest, and the
// handler's streams go on only if the next config has the same. Nothing here works out what a
// route does, or which requests it matches. So a reload may end a stream needlessly, and never
// keeps one wrongly.

import (
	"cmp"
	"crypto/sha256"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// guards is what stands between the requests for one host and a handler.
type guards struct {
	digest [sha256.Size]byte
	// authorities are those that Caddy loaded to verify clients. They are beside the
	// digest because a pool can be compared, but does not list its certificates.
	authorities []*x509.CertPool
	// late are the guards that Caddy would run after the handler.
	late []lateGuard
	// otherHosts are the patterns of the server's other sites.
	otherHosts []string
	// matchers describes those around the handler, which tell it from others in its site.
	matchers string
}

// unguardingServerFields have no say in who gets through, or are read in detail.
var unguardingServerFields = []string{
	"listen", "routes", "errors", "named_routes", "tls_connection_policies", "listener_wrappers",
	"automatic_https", "logs", "metrics", "protocols", "listen_protocols", "enable_full_duplex",
	"read_timeout", "read_header_timeout", "read_idle_timeout", "read_min_rate", "max_header_bytes",
	"write_timeout", "write_idle_timeout", "write_min_rate", "max_write_chunk",
	"idle_timeout", "keepalive_interval", "keepalive_idle", "keepalive_count",
}

// hostsOf returns the patterns of the sites that have a handler, the most specific first.
func (c *serverConfig) hostsOf(handler caddy.Module) (hosts []string) {
	for _, way := range waysTo(handler, slices.Concat(c.Routes, c.Errors.Routes)) {
		own := way[0].entered().hosts()
		if len(own) == 0 {
			own = []string{anyHost}
		}
		hosts = append(hosts, own...)
	}
	if len(hosts) == 0 {
		return []string{anyHost} // It is in a named route that nothing invokes.
	}
	slices.SortFunc(hosts, mostSpecificFirst)
	return slices.Compact(hosts)
}

// guardsOf returns the guards of a handler for one of its hosts. With an error, only their
// digest and authorities are missing.
func (c *serverConfig) guardsOf(handler caddy.Module, host string) (g guards, err error) {
	routes := siteRoutes(c.Routes, host)
	ways := waysTo(handler, routes)
	errorWays := waysTo(handler, siteRoutes(c.Errors.Routes, host))
	g.otherHosts = otherHosts(c.Routes, host)
	for _, way := range slices.Concat(ways, errorWays) {
		g.late = append(g.late, lateGuardsOf(way)...)
		for _, p := range way {
			for _, set := range p.entered().Match {
				g.matchers += fmt.Sprint(set)
			}
		}
	}

	describe := func(f flattener) (steps [][]step) {
		for _, way := range ways {
			steps = append(steps, f.way(way))
		}
		for _, way := range errorWays {
			// Any of the site's routes may have raised the error.
			steps = append(steps, f.routes(routes), f.way(way))
		}
		return steps
	}
	steps := describe(flattener{})
	if mentions([]any{steps, g.late}, sideEffectPlaceholder) {
		steps = describe(flattener{keepHarmless: true})
	}

	settings := maps.Clone(c.fields)
	maps.DeleteFunc(settings, func(name string, _ json.RawMessage) bool { return slices.Contains(unguardingServerFields, name) })
	policies, authorities, err := c.tlsGuards(host, g.otherHosts)
	if err != nil {
		return g, err
	}
	g.authorities = authorities
	g.digest, err = digestOf([]any{settings, c.otherWrappers(), len(c.server.TLSConnPolicies) > 0, policies, steps, g.late})
	return g, err
}

// A position is a handler's place in one list of routes.
type position struct {
	routes         []routeConfig
	route, handler int
}

func (p position) entered() routeConfig { return p.routes[p.route] }

// A way leads through nested lists of routes to a handler. The outermost is first.
type way []position

// waysTo returns every way to a handler. There are several if it is in a named route. A way also
// ends at whatever may hide the handler: another module with one of that name inside it, such as
// reverse_proxy with handle_response, or a named route that invokes itself.
func waysTo(handler caddy.Module, routes []routeConfig) (ways []way) {
	name := caddy.GetModuleName(handler)
	for i, route := range routes {
		for j, h := range route.Handle {
			here := way{{routes, i, j}}
			hides := h.recurses
			eachObject(h.fields, func(inner object) { hides = hides || h.name != name && inner["handler"] == name })
			if hides || any(h.module) == any(handler) {
				ways = append(ways, here)
			}
			for _, inner := range waysTo(handler, h.routes) {
				ways = append(ways, slices.Concat(here, inner))
			}
		}
	}
	return ways
}

// A step is either a handler, or a route that not every request takes. Other nesting leaves no
// trace, since the Caddyfile adapter wraps and merges routes by what else is in the file.
type step struct {
	Handler object
	module  caddyhttp.MiddlewareHandler

	Match    []object
	matchers caddyhttp.MatcherSets
	Terminal bool
	// These two have the names by which digestOf knows a route. A route that leads to the
	// handler is Entered, and the steps inside it follow it in place of being its Steps.
	Group   string `json:"group,omitempty"`
	Steps   []step `json:"handle"`
	Entered bool
}

// A flattener turns routes into steps.
type flattener struct{ keepHarmless bool }

// way returns the steps that a request meets on w.
func (f flattener) way(w way) (steps []step) {
	for _, p := range w {
		route := p.entered()
		steps = append(steps, f.routes(p.routes[:p.route])...)
		// A group matters only if an earlier route can take the request in this one's place.
		if !hasGroup(steps, route.Group) {
			route.Group = ""
		}
		if len(route.Match) > 0 || route.Group != "" {
			steps = append(steps, step{Match: route.Match, Group: route.Group, Entered: true})
		}
		steps = append(steps, f.handlers(route.Handle[:p.handler])...)
		steps = append(steps, f.handler(route.Handle[p.handler])...)
	}
	return steps
}

func hasGroup(steps []step, group string) bool {
	return slices.ContainsFunc(steps, func(s step) bool { return s.Group == group || hasGroup(s.Steps, group) })
}

func (f flattener) routes(routes []routeConfig) (steps []step) {
	for _, route := range routes {
		inner := f.handlers(route.Handle)
		diverts := route.Terminal || route.Group != ""
		if diverts || len(route.Match) > 0 && len(inner) > 0 {
			inner = []step{{Match: route.Match, matchers: route.matchers, Terminal: route.Terminal, Group: route.Group, Steps: inner}}
		}
		steps = append(steps, inner...)
	}
	return steps
}

func (f flattener) handlers(handlers []handlerConfig) (steps []step) {
	for _, h := range handlers {
		steps = slices.Concat(steps, f.handler(h), f.routes(h.routes))
	}
	return steps
}

// handler returns the step of h itself, if it is one.
func (f flattener) handler(h handlerConfig) []step {
	onlyNests := h.name == "subroute" && len(h.fields) == 1 || h.name == "invoke" && len(h.routes) > 0
	switch {
	case onlyNests, isHarmless(h) && !f.keepHarmless:
		return nil
	case slices.Contains(ownHandlers, h.name):
		// Its options do not change which requests it takes.
		return []step{{Handler: object{"handler": h.name}}}
	}
	return []step{{Handler: h.fields, module: h.module}}
}

var (
	ownHandlers = []string{"etcd_proxy", "etcd_watch", "etcd_discovery", "etcd_console"}
	// sideEffectPlaceholder finds a use of what an otherwise harmless route leaves behind.
	sideEffectPlaceholder = regexp.MustCompile(`http\.(regexp|matchers|response\.header)\.`)
	// allowOrigin is the response header that lets other sites' pages in.
	allowOrigin = regexp.MustCompile(`(?i)Access-Control-`)
)

// isHarmless reports whether h passes every request on, and touches nothing but the response and the logs.
func isHarmless(h handlerConfig) bool {
	only := func(allowed ...string) bool {
		for name := range h.fields {
			if name != "handler" && !slices.Contains(allowed, name) {
				return false
			}
		}
		return true
	}
	switch h.name {
	case "encode", "log_append", "push", "timeouts", "tracing":
		return true
	case "headers":
		return only("response") && !mentions(h.fields, allowOrigin)
	case "vars":
		return only(caddyhttp.LogSkipVar, caddyhttp.AccessLoggerNameVarKey, caddyhttp.LogLevelVar)
	}
	return false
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
		name, grouped := fields["group"].(string)
		_, isRoute := fields["handle"]
		if grouped && isRoute {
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
