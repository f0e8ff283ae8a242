package deploy

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// Read returns a file of the checkout.
func Read(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(rig.Root(t), name))
	require.NoError(t, err)
	return string(text)
}

// Example returns the first block of a language in docs/deploy/README.md.
func Example(t *testing.T, language string) string {
	t.Helper()
	_, rest, found := strings.Cut(Read(t, "docs/deploy/README.md"), "```"+language+"\n")
	require.True(t, found, "the page has no %s block", language)
	block, _, _ := strings.Cut(rest, "```")
	return block
}

// Replace swaps old and new strings, in order. Each old one must be there, so that a test
// cannot go on with an example's own address or path after the example has changed.
func Replace(t *testing.T, text string, oldNew ...string) string {
	t.Helper()
	for i := 0; i < len(oldNew); i += 2 {
		require.Contains(t, text, oldNew[i])
		text = strings.ReplaceAll(text, oldNew[i], oldNew[i+1])
	}
	return text
}

// A Query is one PromQL expression of an alert or of the dashboard.
type Query struct {
	// Name is that of its alert, panel or variable.
	Name string
	Expr string
	// Shown are the labels of its result that an annotation, a legend or a variable uses.
	Shown []string
}

var (
	alertExpr   = regexp.MustCompile(`(?m)^ {8}expr: (?:>-)?(.*(?:\n {10}.*)*)`)
	alertLabel  = regexp.MustCompile(`\$labels\.(\w+)`)
	legendLabel = regexp.MustCompile(`\{\{(\w+)\}\}`)
	labelValues = regexp.MustCompile(`^label_values\((.+), (\w+)\)$`)
)

// Alerts returns the rules of alerts.yml. It goes by the file's indentation, as the module has no
// YAML parser of its own; tests/interop checks that Prometheus loads as many.
func Alerts(t *testing.T) []Query {
	t.Helper()
	var queries []Query
	for _, rule := range strings.Split(Read(t, "docs/deploy/alerts.yml"), "- alert: ")[1:] {
		name, _, _ := strings.Cut(rule, "\n")
		expr := alertExpr.FindStringSubmatch(rule)
		require.NotNil(t, expr, "%s has no expr", name)
		queries = append(queries, Query{name, strings.Join(strings.Fields(expr[1]), " "), captures(alertLabel, rule)})
	}
	require.NotEmpty(t, queries)
	return queries
}

// Dashboard returns the queries of dashboard.json, with its variables set to all of the job caddy-etcd.
func Dashboard(t *testing.T) []Query {
	t.Helper()
	var dashboard struct {
		Templating struct {
			List []struct{ Name, Type, Query string }
		}
		Panels []struct {
			Title, Type string
			Targets     []struct{ Expr, LegendFormat string }
		}
	}
	require.NoError(t, json.Unmarshal([]byte(Read(t, "docs/deploy/dashboard.json")), &dashboard))

	values := strings.NewReplacer("$job", "caddy-etcd", "$instance", ".+", "$cluster", ".+", "$__rate_interval", "1m")
	var queries []Query
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" {
			call := labelValues.FindStringSubmatch(variable.Query)
			require.NotNil(t, call, "the variable %s", variable.Name)
			queries = append(queries, Query{variable.Name, values.Replace(call[1]), call[2:]})
		}
	}
	for _, panel := range dashboard.Panels {
		require.True(t, panel.Type == "row" || len(panel.Targets) > 0, "the panel %q has no query", panel.Title)
		for _, target := range panel.Targets {
			queries = append(queries, Query{panel.Title, values.Replace(target.Expr), captures(legendLabel, target.LegendFormat)})
		}
	}
	require.NotEmpty(t, queries)
	return queries
}

// captures returns the first group of each match.
func captures(pattern *regexp.Regexp, text string) []string {
	var groups []string
	for _, match := range pattern.FindAllStringSubmatch(text, -1) {
		groups = append(groups, match[1])
	}
	return groups
}
