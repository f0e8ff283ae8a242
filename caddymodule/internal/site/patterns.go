package site

import (
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"golang.org/x/net/idna"
)

// A matcherSet is the JSON of matchers that must all match. Of these, only host
// and path are understood; any other may match anything.
type matcherSet object

// hosts returns the patterns of the set's host matcher, as Caddy compares them.
func (m matcherSet) hosts() []string { return hostPatterns(m["host"]) }

func hasPlaceholder(s string) bool { return strings.Contains(s, "{") }

func hostPatterns(list any) []string {
	patterns := stringsIn(list)
	for i, pattern := range patterns {
		if hasPlaceholder(pattern) {
			pattern = caddy.NewReplacer().ReplaceKnown(pattern, "")
		}
		if ascii, err := idna.ToASCII(pattern); err == nil {
			pattern = ascii
		}
		patterns[i] = strings.ToLower(pattern)
	}
	return patterns
}

// mayBothMatch is false only if no request matches both a set of a and one of b.
func mayBothMatch(a, b []matcherSet) bool {
	return anyPair(a, b, func(a, b matcherSet) bool {
		return anyPair(a.hosts(), b.hosts(), hostsOverlap) && anyPair(stringsIn(a["path"]), stringsIn(b["path"]), pathsOverlap)
	})
}

// anyPair takes an empty list to overlap with anything, as it sets no condition.
func anyPair[T any](a, b []T, overlap func(a, b T) bool) bool {
	return len(a) == 0 || len(b) == 0 || slices.ContainsFunc(a, func(x T) bool {
		return slices.ContainsFunc(b, func(y T) bool { return overlap(x, y) })
	})
}

// hostsOverlap reports whether a host may match both patterns. "" is any host.
func hostsOverlap(a, b string) bool {
	return a == "" || b == "" || hasPlaceholder(a+b) ||
		slices.EqualFunc(strings.Split(a, "."), strings.Split(b, "."), func(a, b string) bool { return a == b || a == "*" || b == "*" })
}

// coversHost reports whether one of patterns matches every host that host does.
func coversHost(patterns []string, host string) bool {
	return host != "" && slices.ContainsFunc(patterns, func(pattern string) bool {
		return slices.EqualFunc(strings.Split(pattern, "."), strings.Split(host, "."), func(p, h string) bool { return p == h || p == "*" })
	})
}

// pathsOverlap reports whether a path may match both patterns, going by how they start.
func pathsOverlap(a, b string) bool {
	startA, openA := literalStart(a)
	startB, openB := literalStart(b)
	return startA == startB || openA && strings.HasPrefix(startB, startA) || openB && strings.HasPrefix(startA, startB)
}

// literalStart returns what every path that matches pattern starts with, and
// whether more may follow.
func literalStart(pattern string) (start string, open bool) {
	if strings.Contains(pattern, "//") {
		return "", true // Caddy cleans paths in another way for such a pattern.
	}
	pattern = strings.ToLower(pattern)
	if i := strings.IndexAny(pattern, `*?[\{%`); i >= 0 {
		return pattern[:i], true
	}
	return pattern, false
}
