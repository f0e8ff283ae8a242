package grpcproxy

import (
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"
)

// A writer lays a Caddyfile out as "caddy fmt" would.
type writer struct {
	strings.Builder
	depth int
}

// line writes words as they are, and then values, each as one token.
func (w *writer) line(words string, values ...string) {
	if words != "" {
		w.WriteString(strings.Repeat("\t", w.depth) + words)
	}
	for _, value := range values {
		w.WriteString(" " + quote(value))
	}
	w.WriteString("\n")
}

func (w *writer) lineIfSet(words, value string) {
	if value != "" {
		w.line(words, value)
	}
}

func (w *writer) block(words string, body func()) {
	w.line(strings.TrimSpace(words + " {"))
	w.depth++
	body()
	w.depth--
	w.line("}")
}

var bareToken = regexp.MustCompile(`^[\w./:\[\]-]+$`)

// quote takes a value that is writable.
func quote(value string) string {
	if bareToken.MatchString(value) {
		return value
	}
	return "`" + value + "`"
}

// writable reports whether value can be a token that means only itself. Braces would start a
// placeholder, even in quotes.
func writable(value string) bool {
	return utf8.ValidString(value) && !strings.ContainsAny(value, "{}`") && !strings.ContainsFunc(value, unicode.IsControl)
}
