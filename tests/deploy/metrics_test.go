//go:build linux

package deploy

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestEveryMetricAndLabelIsOnARunningProxy(t *testing.T) {
	t.Parallel()
	scraped := parseScrape(get(t, StartUsedProxy(t), "/metrics"))
	for _, query := range slices.Concat(Alerts(t), Dashboard(t)) {
		assert.Empty(t, scraped.lacks(query), "%s: %s", query.Name, query.Expr)
	}
}

func TestAMistakenNameIsNoticed(t *testing.T) {
	scraped := parseScrape("# TYPE calls counter\ncalls{code=\"OK\"} 1\nfiles 2\n")
	for expr, want := range map[string][]string{
		`sum by (code) (rate(calls{code="OK"}[5m])) / files > 2e6`: nil,
		`calls > 0 and file == 1`:                                  {"metric file"},
		`calls{status!="OK"}`:                                      {`calls{status="OK"}`},
		`calls{code=~"OK|Gone"}`:                                   {`calls{code="Gone"}`},
		`sum without (code, method) (calls)`:                       {"label method"},
		`files`:                                                    {"label code"},
	} {
		assert.Equal(t, want, scraped.lacks(Query{Expr: expr, Shown: []string{"code"}}), expr)
	}
}

func TestEveryAlertSaysWhatToDoAndIsTestedBothWays(t *testing.T) {
	rules, cases := Read(t, "docs/deploy/alerts.yml"), Read(t, "docs/deploy/alerts_test.yml")
	for _, rule := range strings.Split(rules, "- alert: ")[1:] {
		assert.Regexp(t, `(?s)severity: (critical|warning).* summary: .* description: `, rule)
	}
	for _, alert := range Alerts(t) {
		silent := regexp.MustCompile(`alertname: ` + alert.Name + `, eval_time: \w+, exp_alerts: \[\]`)
		firing := regexp.MustCompile(`"` + alert.Name + `", alertstate="firing".*\n.*\n +exp_samples: ([&*]only-bad|\[\{)`)
		assert.True(t, silent.MatchString(cases), "no case shows %s silent", alert.Name)
		assert.True(t, firing.MatchString(cases), "no case shows %s firing", alert.Name)
	}
}

// get returns a page's body. It tries again after an error, because a reload drops a connection that
// has just reached one of Caddy's old listeners.
func get(t *testing.T, addr, path string) string {
	t.Helper()
	var body []byte
	rig.Eventually(t, "an answer for "+path, func() bool {
		resp, err := http.Get("http://" + addr + path)
		if err != nil {
			return false
		}
		defer resp.Body.Close()
		body, err = io.ReadAll(resp.Body)
		return err == nil
	})
	return string(body)
}

// A scrape has the values of each label of each metric.
type scrape map[string]map[string][]string

var (
	labelPair = regexp.MustCompile(`(\w+)(=~|!~|!=|=)"([^"]*)"`)
	grouping  = regexp.MustCompile(`\b(?:by|without|on|ignoring) \(([^)]*)\)`)
	// term matches a name with its matchers, or with the parenthesis that makes it a function.
	term = regexp.MustCompile(`\b([a-zA-Z_]\w*)(\{[^}]*\}| *\()?`)
)

// parseScrape adds what Prometheus would: the metric up, and the labels job and instance.
func parseScrape(page string) scrape {
	s := scrape{}
	for line := range strings.Lines("up 1\n" + page) {
		if strings.HasPrefix(line, "#") {
			continue
		}
		name := line[:strings.IndexAny(line, "{ ")]
		if s[name] == nil {
			s[name] = map[string][]string{"job": {"caddy-etcd"}, "instance": {"proxy"}}
		}
		for _, pair := range labelPair.FindAllStringSubmatch(line, -1) {
			s[name][pair[1]] = append(s[name][pair[1]], pair[3])
		}
	}
	return s
}

// lacks lists the metrics, labels and label values that a query names and the scrape does not have.
func (s scrape) lacks(query Query) (missing []string) {
	labels := map[string]bool{}
	for _, match := range term.FindAllStringSubmatch(grouping.ReplaceAllString(query.Expr, ""), -1) {
		name, rest := match[1], match[2]
		if strings.HasSuffix(rest, "(") || slices.Contains([]string{"and", "or", "unless"}, name) {
			continue
		}
		if s[name] == nil {
			missing = append(missing, "metric "+name)
		}
		for label := range s[name] {
			labels[label] = true
		}
		for _, matcher := range labelPair.FindAllStringSubmatch(rest, -1) {
			for value := range strings.SplitSeq(matcher[3], "|") {
				pattern := regexp.MustCompile("^" + value + "$")
				if !slices.ContainsFunc(s[name][matcher[1]], pattern.MatchString) {
					missing = append(missing, fmt.Sprintf("%s{%s=%q}", name, matcher[1], value))
				}
			}
		}
	}

	used := slices.Clone(query.Shown)
	for _, list := range captures(grouping, query.Expr) {
		used = append(used, strings.Split(list, ", ")...)
	}
	for _, label := range used {
		if !labels[label] {
			missing = append(missing, "label "+label)
		}
	}
	return missing
}
