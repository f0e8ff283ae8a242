package site

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// A placement is where a handler stands among its server's routes, as far as that
// can be told while it is being provisioned.
type placement struct {
	// hosts are the patterns of its site, and foreign those of the sites before it.
	hosts, foreign []string
	// matchers describes those of the routes around it, apart from its site's hosts.
	matchers []string
}

// place finds the handler that is being provisioned, below a server's top routes. Caddy provisions
// a list's matchers first, then its routes in order, and clears each route's JSON after. So
// the handler's route is the first that still has JSON.
func place(ctx caddy.Context, top caddyhttp.RouteList) (p placement) {
	lists := []caddyhttp.RouteList{top}
	for _, ancestor := range ctx.Modules() {
		if subroute, ok := ancestor.(*caddyhttp.Subroute); ok {
			lists = append(lists, subroute.Routes)
		}
	}
	for depth, routes := range lists {
		i := slices.IndexFunc(routes, func(r caddyhttp.Route) bool { return len(r.HandlersRaw) > 0 })
		if i < 0 {
			continue // The handler is in a named route or an error route.
		}
		for _, matcher := range slices.Concat(routes[i].MatcherSets...) {
			if _, host := matcher.(*caddyhttp.MatchHost); depth > 0 || !host {
				// A matcher that cannot be encoded is described by its type alone.
				text, _ := json.Marshal(matcher)
				p.matchers = append(p.matchers, fmt.Sprintf("%T %s", matcher, text))
			}
		}
		if depth == 0 {
			p.hosts = hostsOf(routes[i])
			for _, earlier := range routes[:i] {
				if earlier.Terminal && len(slices.Concat(earlier.MatcherSets...)) == 1 {
					p.foreign = append(p.foreign, hostsOf(earlier)...)
				}
			}
		}
	}
	slices.Sort(p.matchers) // Caddy loads a set's matchers from a map.
	if len(p.hosts) == 0 {
		p.hosts = []string{anyHost}
	}
	return p
}

func hostsOf(route caddyhttp.Route) (hosts []string) {
	for _, matcher := range slices.Concat(route.MatcherSets...) {
		if match, ok := matcher.(*caddyhttp.MatchHost); ok {
			hosts = append(hosts, *match...)
		}
	}
	return hosts
}
