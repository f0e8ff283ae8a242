package site

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

const (
	proxyHandler     = "etcd_proxy"
	watchHandler     = "etcd_watch"
	discoveryHandler = "etcd_discovery"
)

func isOwnHandler(name string) bool {
	return name == proxyHandler || name == watchHandler || name == discoveryHandler
}

// A target is the handler whose guards are wanted.
type target struct {
	name string
	// module is nil if the handler is hidden inside another module. Every hidden
	// handler of that name may then be it.
	module caddy.Module
}

func (c *serverConfig) targetOf(module caddy.Module) target {
	t := target{name: caddy.GetModuleName(module)}
	routes := slices.Concat(c.Routes, c.Errors.Routes, slices.Collect(maps.Values(c.NamedRoutes)))
	if (handlerConfig{Routes: routes}).has(func(h handlerConfig) bool { return h.module == module }) {
		t.module = module
	}
	return t
}

// is takes a recursion for t too, as it may lead back to t by way of more guards.
func (t target) is(h handlerConfig) bool {
	return h.Name == t.name && h.module == t.module || h.recurses
}

// A passedRoute is a route that a request meets on its way to a handler.
type passedRoute struct {
	routeConfig
	// entered is whether the handler is inside it. Handle then stops short of that.
	entered bool
}

// waysThrough returns each sequence of routes that leads to t, after those of before.
// There are several only if t is in a named route, or hidden.
func (t target) waysThrough(routes []routeConfig, before []passedRoute) (ways [][]passedRoute) {
	before = slices.Clip(before)
	for _, route := range routes {
		for i, h := range route.Handle {
			if !h.has(t.is) {
				continue
			}
			entered := passedRoute{route, true}
			entered.Handle = route.Handle[:i]
			if !h.isList() && !isOwnHandler(h.Name) {
				// There is no telling what runs first inside a module, so all of it counts.
				entered.Handle = route.Handle[:i+1]
			}
			way := append(slices.Clone(before), entered)
			if h.isList() {
				ways = append(ways, t.waysThrough(h.Routes, way)...)
			} else {
				ways = append(ways, way)
			}
		}
		before = append(before, passedRoute{route, false})
	}
	return ways
}

// A step is a handler or route that has a say in who gets through. Nesting without
// a condition leaves no trace in steps, since the Caddyfile adapter wraps and merges
// routes by what else is in the file.
type step struct {
	Handler *handlerConfig

	Match []matcherSet
	// A request that matches goes into the route that has the handler if Enters, is
	// lost to the handler if Diverts, and otherwise goes through Steps.
	Enters, Diverts bool
	Steps           []step
	// Skips numbers the later routes of its group, which such a request then skips.
	Skips []int
}

// A backtrack follows a way from the handler back to the start of the server, so
// that at each route it knows what has to hold of a request that gets through.
type backtrack struct {
	// target is the name of the handler.
	target string
	// known is conditions on the host and path, all of which such a request meets here.
	known [][]matcherSet
	// enteredGroups is the groups of the later routes that it has to enter.
	enteredGroups map[string]bool
	// laterInGroup numbers, by group, the other later routes that are steps.
	laterInGroup map[string][]int
	numbered     int
	// readsSideEffects is whether a later step has a sideEffectPlaceholder.
	readsSideEffects bool
}

// sideEffectPlaceholder finds a use of what an otherwise harmless route leaves behind.
var sideEffectPlaceholder = regexp.MustCompile(`http\.(regexp|matchers|response\.header)\.`)

// stepsOf returns the steps on a way to the named handler, from the last to the first.
func stepsOf(way []passedRoute, target, host string) (steps []step) {
	known := matcherSet{"host": []any{host}}
	if target == proxyHandler {
		known["path"] = []any{"/etcdserverpb.*", "/v3*", "/grpc.*"}
	}
	b := backtrack{target: target, known: [][]matcherSet{{known}}, enteredGroups: map[string]bool{}, laterInGroup: map[string][]int{}}
	for _, route := range slices.Backward(way) {
		if route.entered {
			steps = append(steps, b.enter(route.routeConfig)...)
		} else {
			steps = append(steps, b.pass(route.routeConfig)...)
		}
	}
	return steps
}

// enter returns the steps of a route that has the handler inside it.
func (b *backtrack) enter(route routeConfig) []step {
	steps := b.handlers(route.Handle)
	b.known = append(b.known, route.Match)
	if route.Group != "" {
		b.enteredGroups[route.Group] = true
	}
	s := step{Match: route.Match, Enters: true, Skips: b.laterInGroup[route.Group]}
	if len(s.Match) == 0 && len(s.Skips) == 0 {
		return steps
	}
	return append(steps, b.note(s))
}

// pass returns the steps of a route that comes before the handler's.
func (b *backtrack) pass(route routeConfig) []step {
	s := step{Match: route.Match, Diverts: route.Terminal || b.enteredGroups[route.Group] || answers(route)}
	forOthers := slices.ContainsFunc(b.known, func(known []matcherSet) bool { return !mayBothMatch(known, route.Match) })
	if forOthers && (s.Diverts || !route.has(mayRewrite)) {
		return nil
	}
	if !s.Diverts {
		s.Steps, s.Skips = b.handlers(route.Handle), b.laterInGroup[route.Group]
		if len(s.Steps) == 0 && len(s.Skips) == 0 && !b.readsSideEffects {
			return nil
		}
		if len(s.Match) == 0 && route.Group == "" {
			return s.Steps
		}
	}
	b.numbered++
	if route.Group != "" {
		b.laterInGroup[route.Group] = append(b.laterInGroup[route.Group], b.numbered)
	}
	return []step{b.note(s)}
}

func (b *backtrack) handlers(handlers []handlerConfig) (steps []step) {
	for _, h := range slices.Backward(handlers) {
		switch {
		case h.isList():
			for _, route := range slices.Backward(h.Routes) {
				steps = append(steps, b.pass(route)...)
			}
		case isOwnHandler(h.Name):
			// Its settings do not change which requests it takes. And etcd_watch takes
			// only GET, which no stream of etcd_proxy is.
			if h.Name == b.target || h.Name == discoveryHandler || b.target == discoveryHandler {
				steps = append(steps, step{Handler: &handlerConfig{Name: h.Name}})
			}
		case !onlyObserves(h) || b.readsSideEffects:
			steps = append(steps, b.note(step{Handler: &h}))
			if h.has(mayRewrite) {
				b.known = nil
			}
		}
	}
	return steps
}

// note records whether s reads side effects, and returns it.
func (b *backtrack) note(s step) step {
	text, err := json.Marshal(s)
	b.readsSideEffects = b.readsSideEffects || err != nil || sideEffectPlaceholder.Match(text)
	return s
}

// onlyObserves reports whether h passes every request on, and touches nothing but
// the response and the logs.
func onlyObserves(h handlerConfig) bool {
	only := func(allowed ...string) bool {
		for name := range h.Fields {
			if name != "handler" && !slices.Contains(allowed, name) {
				return false
			}
		}
		return true
	}
	switch h.Name {
	case "encode", "log_append", "push", "timeouts", "tracing":
		return true
	case "headers":
		return only("response")
	case "subroute":
		return only()
	case "vars":
		return only(caddyhttp.LogSkipVar, caddyhttp.AccessLoggerNameVarKey, "log_level")
	}
	return false
}

// answers reports whether no request that route matches goes on to the next one.
func answers(route routeConfig) bool {
	return slices.ContainsFunc(route.Handle, func(h handlerConfig) bool {
		switch h.Name {
		case "error", "metrics":
			return true
		case "static_response":
			// Early Hints, 103, pass the request on.
			status, _ := json.Marshal(h.Fields["status_code"])
			return strings.Trim(string(status), `"`) != "103" && !hasPlaceholder(string(status))
		case "reverse_proxy":
			return h.Fields["handle_response"] == nil
		case "file_server":
			return h.Fields["pass_thru"] != true
		}
		return h.isList() && slices.ContainsFunc(h.Routes, func(r routeConfig) bool { return len(r.Match) == 0 && r.Group == "" && answers(r) })
	})
}

// mayRewrite is false only for a handler that leaves the host and the path alone.
func mayRewrite(h handlerConfig) bool {
	switch h.Name {
	case "authentication", "error", "file_server", "map", "request_body", "reverse_proxy", "static_response", "subroute", "vars":
		return false
	case "headers":
		namesHost := false
		eachObject(h.Fields, func(fields object) {
			for name := range fields {
				namesHost = namesHost || strings.EqualFold(name, "Host")
			}
		})
		return namesHost
	}
	return !onlyObserves(h) && !isOwnHandler(h.Name)
}
