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
)

// guardFields are the parts of Caddy's JSON that decide who gets to a handler:
// authentication, address matchers, and client certificates.
var guardFields = []string{"providers", "remote_ip", "client_ip", "client_authentication"}

// describeRoute returns the hosts of the handler that is being provisioned, and
// a digest of what guards it. Caddy provisions a list's matchers first, then its
// routes in order, and clears each route's JSON after. So the routes before the
// handler's own are modules by now, and its own is still JSON.
//
// The digest must not depend on whether a site is wrapped in a subroute, which
// the Caddyfile adapter does once another site shares its port.
func describeRoute(ctx caddy.Context, server *caddyhttp.Server) (hosts []string, digest string) {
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
			hosts = hostsOf(own)
			earlier = slices.DeleteFunc(slices.Clone(earlier), func(r caddyhttp.Route) bool {
				return r.Terminal && len(hostsOf(r)) > 0 // It is another site.
			})
		}
		guards = slices.Concat(guards, routeGuards(earlier), addressGuards(own.MatcherSets))
		if isNextList := len(own.HandlersRaw) == 1 && depth+1 < len(lists); !isNextList {
			guards = append(guards, jsonGuards(asJSON(own.HandlersRaw))...)
		}
	}
	guards = append(guards, jsonGuards(asJSON(server.TLSConnPolicies))...)
	sum := sha256.Sum256(asJSON(guards))
	return hosts, string(sum[:])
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
		found := addressGuards(route.MatcherSets)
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

func addressGuards(sets caddyhttp.MatcherSets) []string {
	return describeMatchers(sets, func(matcher any) bool {
		switch matcher.(type) {
		case *caddyhttp.MatchRemoteIP, *caddyhttp.MatchClientIP:
			return true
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
