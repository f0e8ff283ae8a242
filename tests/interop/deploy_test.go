//go:build interop

package interop

import (
	"encoding/json"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/tests/deploy"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

func TestSystemdAcceptsTheUnitAndRatesItHardened(t *testing.T) {
	t.Parallel()
	// verify wants the program to exist.
	unit := filepath.Join(t.TempDir(), "caddy-etcd.service")
	text := deploy.Replace(t, deploy.Read(t, "docs/deploy/caddy-etcd.service"), "/usr/local/bin/caddy", rig.Binary(t, "caddy"))
	require.NoError(t, os.WriteFile(unit, []byte(text), 0o600))
	analyze := program(t, "systemd-analyze")

	// A setting that systemd ignores is only a warning, which names the unit.
	out, err := exec.CommandContext(rig.Bounded(t), analyze, "verify", unit).CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.NotContains(t, string(out), "caddy-etcd.service")

	// The threshold is in tenths of the exposure, which runs from 0 to 10.
	out, err = exec.CommandContext(rig.Bounded(t), analyze, "security", "--offline=true", "--threshold=17", unit).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

func TestPromtoolPassesTheAlerts(t *testing.T) {
	t.Parallel()
	for _, args := range [][]string{{"check", "rules", "--lint-fatal", "alerts.yml"}, {"test", "rules", "alerts_test.yml"}} {
		cmd := exec.CommandContext(rig.Bounded(t), installed(t, "prometheus/usr/bin/promtool"), args...)
		cmd.Dir = filepath.Join(rig.Root(t), "docs", "deploy")
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
}

func TestPrometheusRunsTheAlertsAndTheDashboardOnAProxy(t *testing.T) {
	t.Parallel()
	dir, addr := t.TempDir(), rig.Addr(t)
	config := "global: {evaluation_interval: 250ms}\n" + deploy.Replace(t, deploy.Example(t, "yaml"),
		"15s", "1s",
		"10.0.0.10:2381", deploy.StartUsedProxy(t),
		"alerts.yml", filepath.Join(rig.Root(t), "docs", "deploy", "alerts.yml"))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "prometheus.yml"), []byte(config), 0o600))
	rig.Start(t, "prometheus", nil, installed(t, "prometheus/usr/bin/prometheus"), "--web.listen-address="+addr,
		"--config.file="+filepath.Join(dir, "prometheus.yml"), "--storage.tsdb.path="+filepath.Join(dir, "data"))

	// ask gives false until Prometheus has started, and for a query that it refuses.
	ask := func(path string, answer any) bool {
		resp, err := http.Get("http://" + addr + "/api/v1/" + path)
		if err != nil {
			return false
		}
		defer resp.Body.Close()
		return resp.StatusCode == http.StatusOK && json.NewDecoder(resp.Body).Decode(answer) == nil
	}

	for _, query := range deploy.Dashboard(t) {
		var answer struct {
			Data struct {
				Result []struct{ Metric map[string]string }
			}
		}
		rig.Eventually(t, "data for "+query.Expr, func() bool {
			return ask("query?query="+url.QueryEscape(query.Expr), &answer) && len(answer.Data.Result) > 0
		})
		for _, label := range query.Shown {
			assert.Contains(t, answer.Data.Result[0].Metric, label, query.Name)
		}
	}

	// The proxy has one cluster that is well, and one that does not answer.
	type rule struct {
		Name, Health string
		Alerts       []struct{ Labels map[string]string }
	}
	var rules []rule
	rig.Eventually(t, "every rule to run, and the cluster that is away to be noticed", func() bool {
		var answer struct {
			Data struct{ Groups []struct{ Rules []rule } }
		}
		rules = nil
		if !ask("rules", &answer) {
			return false
		}
		for _, group := range answer.Data.Groups {
			rules = append(rules, group.Rules...)
		}
		return !slices.ContainsFunc(rules, func(r rule) bool {
			return r.Health != "ok" || r.Name == "CaddyEtcdNotReady" && len(r.Alerts) == 0
		})
	})
	require.Len(t, rules, len(deploy.Alerts(t)))
	notReady := rules[slices.IndexFunc(rules, func(r rule) bool { return r.Name == "CaddyEtcdNotReady" })]
	require.True(t, slices.ContainsFunc(notReady.Alerts, func(a struct{ Labels map[string]string }) bool {
		return a.Labels["cluster"] == "away"
	}))
}
