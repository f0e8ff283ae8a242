package caddymodule

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/caddyauth"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"github.com/caddyserver/certmagic"
)

// guardFields are the parts of Caddy's JSON that decide who gets to a handler:
// authentication, address matchers, and client certificates.
var guardFields = []string{"providers", "remote_ip", "client_ip", "client_authentication"}

// A placement is where a handler stands among its server's routes.
type placement struct {
	// hosts are the patterns of its site, and foreign those of the sites before it.
	hosts, foreign []string
	// guards is a digest of what decides which requests get to it.
	guards string
}

// describeRoute places the handler that is being provisioned. Caddy provisions a
// list's matchers first, then its routes in order, and clears each route's JSON
// after. So the routes before the handler's own are modules by now, and its own
// is still JSON.
//
// The digest must not depend on whether a site is wrapped in a subroute, which
// the Caddyfile adapter does once another site shares its port.
func describeRoute(ctx caddy.Context, server *caddyhttp.Server) (p placement) {
	lists := []caddyhttp.RouteList{server.Routes}
	for _, ancestor := range ctx.Modules() {
		if subroute, ok := ancestor.(*caddyhttp.Subroute); ok {
			lists = append(lists, subroute.Routes)
		}
	}
	var guards []string
	for depth, routes := range lists {
		i := slices.IndexFunc(routes, func(r caddyhttp.Route) bool { return len(r.HandlersRaw) > 0 })
		if i < 0 {
			// The handler is in a named route, which any of these may invoke.
			guards = append(guards, routeGuards(routes)...)
			continue
		}
		own, earlier := routes[i], routes[:i]
		if depth == 0 {
			p.hosts = hostsOf(own)
			earlier = slices.DeleteFunc(slices.Clone(earlier), func(r caddyhttp.Route) bool {
				anotherSite := r.Terminal && len(hostsOf(r)) > 0
				if anotherSite && len(slices.Concat(r.MatcherSets...)) == 1 {
					p.foreign = append(p.foreign, hostsOf(r)...)
				}
				return anotherSite
			})
		}
		guards = slices.Concat(guards, routeGuards(earlier), describeMatchers(own.MatcherSets, func(matcher any) bool {
			_, host := matcher.(*caddyhttp.MatchHost)
			return depth > 0 || !host
		}))
		if isNextList := len(own.HandlersRaw) == 1 && depth+1 < len(lists); !isNextList {
			guards = append(guards, jsonGuards(asJSON(own.HandlersRaw))...)
		}
	}
	for _, policy := range server.TLSConnPolicies {
		if policy != nil && covers(policy, p.hosts) {
			guards = append(guards, jsonGuards(asJSON(policy))...)
		}
	}
	sum := sha256.Sum256(asJSON(guards))
	p.guards = string(sum[:])
	return p
}

// covers reports whether a TLS policy may apply to one of hosts. No hosts is all.
func covers(policy *caddytls.ConnectionPolicy, hosts []string) bool {
	var names []string
	if len(hosts) == 0 || json.Unmarshal(policy.MatchersRaw["sni"], &names) != nil {
		return true
	}
	return slices.ContainsFunc(hosts, func(host string) bool {
		return slices.ContainsFunc(names, func(name string) bool { return matchesHost(name, host) || matchesHost(host, name) })
	})
}

// matchesHost takes a pattern with a placeholder to match anything.
func matchesHost(pattern, host string) bool {
	return pattern == "" || hasPlaceholder(pattern) || certmagic.MatchWildcard(host, pattern)
}

func hostsOf(route caddyhttp.Route) (hosts []string) {
	for _, matcher := range slices.Concat(route.MatcherSets...) {
		if match, ok := matcher.(*caddyhttp.MatchHost); ok {
			hosts = append(hosts, *match...)
		}
	}
	return hosts
}

// routeGuards describes the guards of provisioned routes, and where each applies.
func routeGuards(routes caddyhttp.RouteList) (guards []string) {
	for _, route := range routes {
		found := describeMatchers(route.MatcherSets, func(matcher any) bool {
			switch matcher.(type) {
			case *caddyhttp.MatchRemoteIP, *caddyhttp.MatchClientIP:
				return true
			case *caddyhttp.MatchHeader, *caddyhttp.MatchHeaderRE, *caddyhttp.MatchExpression:
				return refuses(route)
			}
			return false
		})
		for _, handler := range route.Handlers {
			switch h := handler.(type) {
			case *caddyhttp.Subroute:
				found = append(found, routeGuards(h.Routes)...)
			case *caddyauth.Authentication:
				found = append(found, providerGuards(h.Providers)...)
			}
		}
		if len(found) > 0 {
			guards = slices.Concat(guards, found, describeMatchers(route.MatcherSets, func(any) bool { return true }))
		}
	}
	return guards
}

func providerGuards(providers map[string]caddyauth.Authenticator) (guards []string) {
	for _, name := range slices.Sorted(maps.Keys(providers)) {
		config := asJSON(providers[name])
		if basic, ok := providers[name].(*caddyauth.HTTPBasicAuth); ok {
			config = asJSON(basic.Accounts)
		}
		guards = append(guards, name, string(config))
	}
	return guards
}

// refuses reports whether a route may answer with respond, abort or error.
func refuses(route caddyhttp.Route) bool {
	return slices.ContainsFunc(route.Handlers, func(handler caddyhttp.MiddlewareHandler) bool {
		switch h := handler.(type) {
		case *caddyhttp.StaticResponse, *caddyhttp.StaticError:
			return true
		case *caddyhttp.Subroute:
			return slices.ContainsFunc(h.Routes, refuses)
		}
		return false
	})
}

// describeMatchers sorts its result, as Caddy loads a set's matchers from a map.
func describeMatchers(sets caddyhttp.MatcherSets, wanted func(matcher any) bool) (texts []string) {
	for _, matcher := range slices.Concat(sets...) {
		if not, ok := matcher.(*caddyhttp.MatchNot); ok {
			for _, text := range describeMatchers(not.MatcherSets, wanted) {
				texts = append(texts, "not "+text)
			}
		} else if wanted(matcher) {
			texts = append(texts, fmt.Sprintf("%T %s", matcher, asJSON(matcher)))
		}
	}
	slices.Sort(texts)
	return texts
}

// jsonGuards describes the guards in a piece of config, and where each applies.
func jsonGuards(config json.RawMessage) (guards []string) {
	var list []json.RawMessage
	var object map[string]json.RawMessage
	if json.Unmarshal(config, &list) != nil && json.Unmarshal(config, &object) != nil {
		return nil
	}
	for _, item := range list {
		guards = append(guards, jsonGuards(item)...)
	}
	for _, name := range slices.Sorted(maps.Keys(object)) {
		if slices.Contains(guardFields, name) {
			// A password may be in a file, and change while the config does not.
			guards = append(guards, name, caddy.NewReplacer().ReplaceKnown(string(object[name]), ""))
		} else {
			guards = append(guards, jsonGuards(object[name])...)
		}
	}
	if match, ok := object["match"]; ok && len(guards) > 0 {
		guards = append(guards, string(match))
	}
	return guards
}

// asJSON is empty for a module that cannot be encoded again, which then counts
// as unchanged.
func asJSON(v any) json.RawMessage {
	text, _ := json.Marshal(v)
	return text
}
