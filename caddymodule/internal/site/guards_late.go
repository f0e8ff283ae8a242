package site

// A Caddyfile's directives run in a fixed order, and not as they are written. The plugin's run
// before "respond", so that a plain one can answer what they pass on, and a "handle" or "invoke"
// runs before "error" and "abort". A refusal that reads as a guard would then never be reached. So
// the plugin's handlers try the refusals that follow them, before they serve a request.

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strconv"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// A lateGuard is a route after the handler that refuses some requests.
type lateGuard struct {
	// Conditions are the routes around the refusal, without their steps. All must match.
	Conditions []step
	// Rewritten is whether a block around the handler changes the URL, as handle_path does. The
	// guard is outside that block, and so is given the URL that the client sent.
	Rewritten bool
	refusal   caddyhttp.MiddlewareHandler
}

var (
	rewriteHandler = regexp.MustCompile(`"handler":"rewrite"`)
	addressMatcher = regexp.MustCompile(`remote_ip|client_ip|remote\.host`)
)

// lateGuardsOf returns the guards in the routes that follow w, from the inside out.
func lateGuardsOf(w way) (guards []lateGuard) {
	selective := false
	for depth, p := range slices.Backward(w) {
		entered := p.entered()
		selective = selective || len(entered.Match) > 0
		// The other routes of a group, such as sibling "handle" blocks, are alternatives.
		later := slices.DeleteFunc(slices.Clone(p.routes[p.route+1:]), func(r routeConfig) bool { return r.Group != "" && r.Group == entered.Group })
		for _, g := range refusalsIn(flattener{}.routes(later), nil, selective) {
			g.Rewritten = mentions(flattener{}.way(w[depth+1:]), rewriteHandler)
			guards = append(guards, g)
		}
	}
	return guards
}

// refusalsIn returns the routes that have a matcher, and answer with a refusal. The handler is
// selective if a matcher chooses its requests.
func refusalsIn(steps, around []step, selective bool) (guards []lateGuard) {
	for _, s := range steps {
		if len(s.Steps) == 0 {
			continue
		}
		conditions := around
		if len(s.Match) > 0 {
			conditions = append(slices.Clip(around), step{Match: s.Match, matchers: s.matchers})
		}
		first := slices.IndexFunc(s.Steps, mayAnswer)
		if len(s.Match) > 0 && first >= 0 && refuses(s.Steps[first].Handler, s.Match, selective) {
			guards = append(guards, lateGuard{Conditions: conditions, refusal: s.Steps[first].module})
		}
		guards = append(guards, refusalsIn(s.Steps, conditions, selective)...)
	}
	return guards
}

// mayAnswer is false of a step that can come before a refusal without making it a fallback.
func mayAnswer(s step) bool {
	if s.Handler == nil {
		return slices.ContainsFunc(s.Steps, mayAnswer)
	}
	name, _ := s.Handler["handler"].(string)
	return !slices.Contains(ownHandlers, name) && !slices.Contains([]string{"headers", "map", "rewrite", "vars"}, name)
}

// refuses tells a handler that turns away the requests of match from one that is a fallback for them.
func refuses(handler object, match []object, selective bool) bool {
	name := handler["handler"]
	if name != "error" && name != "static_response" {
		return false
	}
	if handler["status_code"] == nil {
		return name == "error" || handler["abort"] == true || mentions(match, addressMatcher)
	}
	status, err := strconv.Atoi(fmt.Sprint(handler["status_code"]))
	switch {
	case err != nil: // It is a placeholder.
		return true
	case status == http.StatusNotFound && selective && isRemainder(match):
		return false
	case status == http.StatusEarlyHints: // The request goes on.
		return false
	}
	return name == "error" || status >= http.StatusBadRequest || mentions(match, addressMatcher)
}

// isRemainder reports whether match is "every other path", as in "not path /metrics" or "not file".
func isRemainder(match []object) bool {
	if len(match) != 1 || len(match[0]) != 1 || match[0]["not"] == nil {
		return false
	}
	sets, _ := match[0]["not"].([]any)
	return !slices.ContainsFunc(sets, func(set any) bool {
		matchers, _ := set.(object)
		return len(matchers) != 1 || matchers["path"] == nil && matchers["file"] == nil
	})
}

// refusalOf returns what answers r if the guard refuses it, or else nil.
func (g lateGuard) refusalOf(r *http.Request) caddyhttp.Handler {
	original, ok := r.Context().Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	if ok && g.Rewritten {
		// Placeholders read the same URL, so a copy of the request would not do.
		rewritten := *r.URL
		*r.URL = *original.URL
		defer func() { *r.URL = rewritten }()
	}
	for _, condition := range g.Conditions {
		matches, err := condition.matchers.AnyMatchWithError(r)
		if err != nil {
			return caddyhttp.HandlerFunc(func(http.ResponseWriter, *http.Request) error { return err })
		}
		if !matches {
			return nil
		}
	}
	return caddyhttp.HandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		return g.refusal.ServeHTTP(w, r, answer(http.StatusForbidden, ""))
	})
}
