// Package wildcard matches names against patterns in which a * stands for any text.
package wildcard

import (
	"regexp"
	"strings"
)

// In reports whether a pattern has a wildcard.
func In(pattern string) bool { return strings.Contains(pattern, "*") }

// Compile returns a function that reports whether the whole of a name matches.
func Compile(pattern string) func(name string) bool {
	literal := regexp.QuoteMeta(strings.ToValidUTF8(pattern, "?"))
	return regexp.MustCompile(`(?s)^` + strings.ReplaceAll(literal, `\*`, `.*`) + `$`).MatchString
}
