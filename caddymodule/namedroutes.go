package caddymodule

// Caddy's adapter merges neighbouring directives that have no matcher into one route. If that
// leaves a named route with a single route, it keeps only the first handler of it, and says
// nothing: of "header" and "basic_auth", the password is gone. What was dropped shows nowhere in
// the result, so the plugin's directives read the Caddyfile again to find it.

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// namedRoutesChecked is a key in the adapter's state.
const namedRoutesChecked = "etcd.named_routes_checked"

// checkNamedRoutes refuses a Caddyfile in which the adapter cuts a named route of a site that has
// one of the plugin's directives. It cannot see a Caddyfile that is not in a file.
func checkNamedRoutes(h httpcaddyfile.Helper) error {
	if h.State[namedRoutesChecked] != nil {
		return nil
	}
	h.State[namedRoutesChecked] = true
	blocks := sourceOf(h)
	for _, site := range blocks {
		if site.IsNamedRoute {
			continue
		}
		reached := withInvoked(site, blocks)
		if !slices.ContainsFunc(reached, hasOwnDirective) {
			continue
		}
		for _, named := range reached[1:] {
			if isCut(h, named) {
				name := named.Keys[0]
				return fmt.Errorf("named route %q, at %s:%d: Caddy would keep one of its directives and drop the others; "+
					"put them inside one route block, in the order in which they are to run", name.Text, name.File, name.Line)
			}
		}
	}
	return nil
}

// sourceOf returns the blocks of the Caddyfile that is being adapted, or none.
func sourceOf(h httpcaddyfile.Helper) []caddyfile.ServerBlock {
	path, _ := h.Option("filename").(string)
	info, err := os.Stat(path)
	if err != nil || !info.Mode().IsRegular() {
		return nil // A pipe cannot be read twice.
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil
	}
	blocks, _ := caddyfile.Parse(path, text) // The adapter has parsed the same text.
	return blocks
}

// linesOf returns the words of each line in a block, at any depth.
func linesOf(block caddyfile.ServerBlock) (lines [][]string) {
	d := caddyfile.NewDispenser(slices.Concat(block.Segments...))
	for d.Next() {
		first := d.Val()
		lines = append(lines, append([]string{first}, d.RemainingArgs()...))
	}
	return lines
}

func hasOwnDirective(block caddyfile.ServerBlock) bool {
	return slices.ContainsFunc(linesOf(block), func(line []string) bool { return slices.Contains(directives, line[0]) })
}

// withInvoked returns site, and then the named routes that it invokes, directly or not.
func withInvoked(site caddyfile.ServerBlock, all []caddyfile.ServerBlock) []caddyfile.ServerBlock {
	reached, seen := []caddyfile.ServerBlock{site}, map[string]bool{}
	for i := 0; i < len(reached); i++ {
		for _, line := range linesOf(reached[i]) {
			name := line[len(line)-1]
			if line[0] != "invoke" || seen[name] {
				continue
			}
			seen[name] = true
			for _, block := range all {
				if block.IsNamedRoute && block.Keys[0].Text == name {
					reached = append(reached, block)
				}
			}
		}
	}
	return reached
}

// isCut builds a named route as the adapter does, and reports whether that would drop a handler.
func isCut(h httpcaddyfile.Helper, named caddyfile.ServerBlock) bool {
	var tokens []caddyfile.Token
	shorthands := httpcaddyfile.NewShorthandReplacer()
	for _, segment := range named.Segments {
		segment = slices.Clone(segment)
		shorthands.ApplyToSegment(&segment)
		tokens = append(tokens, segment...)
	}
	for i, token := range tokens {
		if strings.HasPrefix(token.Text, "@") {
			tokens[i].Text += ".named" // h knows the matchers of its own block, which may have the same names.
		}
	}
	h.Dispenser, h.State = caddyfile.NewDispenser(tokens), map[string]any{namedRoutesChecked: true}
	handler, err := httpcaddyfile.ParseSegmentAsSubroute(h)
	if err != nil {
		return false // The adapter reports that itself.
	}
	routes := handler.(*caddyhttp.Subroute).Routes
	return len(routes) == 1 && len(routes[0].MatcherSetsRaw) == 0 && len(routes[0].HandlersRaw) > 1
}
