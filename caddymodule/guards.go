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
	// lateRefusal is whether a later route looks meant to guard it.
	lateRefusal bool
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
		own, earlier := routes[i], slices.Clone(routes[:i])
		p.lateRefusal = p.lateRefusal || slices.ContainsFunc(routes[i+1:], refusesSome)
		for j, route := range earlier {
			if route.Group != "" && route.Group == own.Group && !refuses(route) {
				earlier[j].Handlers = nil // No request meets both these and the handler.
			}
		}
		if depth == 0 {
			p.hosts = hostsOf(own)
			earlier = slices.DeleteFunc(earlier, func(r caddyhttp.Route) bool {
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
			for _, handler := range own.HandlersRaw {
				guards = append(guards, handlerGuards(handler)...)
			}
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
			}
			return refuses(route)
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

// handlerGuards describes a handler that is still JSON. The Caddyfile adapter puts
// basic_auth in the handler's own route or in an earlier one, by what stands
// between them, so it is described as providerGuards would.
func handlerGuards(config json.RawMessage) []string {
	var handler struct {
		Providers map[string]*caddyauth.HTTPBasicAuth `json:"providers"`
	}
	if json.Unmarshal(config, &handler) != nil || len(handler.Providers) != 1 || handler.Providers["http_basic"] == nil {
		return jsonGuards(config)
	}
	basic, repl := handler.Providers["http_basic"], caddy.NewReplacer()
	basic.Accounts = map[string]caddyauth.Account{}
	for _, account := range basic.AccountList {
		account.Username, account.Password = repl.ReplaceKnown(account.Username, ""), repl.ReplaceKnown(account.Password, "")
		basic.Accounts[account.Username] = account
	}
	return providerGuards(map[string]caddyauth.Authenticator{"http_basic": basic})
}

// refuses reports whether a provisioned route may turn a request away.
func refuses(route caddyhttp.Route) bool {
	return slices.ContainsFunc(route.Handlers, func(handler caddyhttp.MiddlewareHandler) bool {
		switch h := handler.(type) {
		case *caddyhttp.StaticError:
			return true
		case *caddyhttp.StaticResponse:
			return h.Abort || denial(h.StatusCode)
		case *caddyhttp.Subroute:
			return slices.ContainsFunc(h.Routes, refuses)
		}
		return false
	})
}

// refusesSome reports whether a route that is still JSON is "respond @some 403".
func refusesSome(route caddyhttp.Route) bool {
	return len(route.MatcherSets) > 0 && slices.ContainsFunc(route.HandlersRaw, func(config json.RawMessage) bool {
		var response caddyhttp.StaticResponse
		return json.Unmarshal(config, &response) == nil && denial(response.StatusCode)
	})
}

func denial(status caddyhttp.WeakString) bool { return status == "401" || status == "403" }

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
