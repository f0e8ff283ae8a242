package cli

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"runtime/debug"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/spf13/cobra"
	"go.etcd.io/etcd/api/v3/version"
)

// versions are those of this binary, and of the clusters behind the Caddy that is running.
type versions struct {
	Plugin   string            `json:"plugin"`
	Caddy    string            `json:"caddy"`
	Etcd     string            `json:"etcd"`
	Clusters map[string]string `json:"clusters,omitempty"`
}

func versionCommand() *cobra.Command {
	cmd := adminCommand("version", "Prints the versions of the plugin, Caddy and etcd in this binary", runVersion)
	cmd.Long = cmd.Short + ".\n\nWith --address, --config or --cluster, it also asks a running Caddy for those of its clusters."
	return cmd
}

func runVersion(c adminClient) error {
	v := versions{Plugin: ModuleVersion("github.com/caddyetcd/caddy-etcd"), Etcd: version.Version, Clusters: map[string]string{}}
	v.Caddy, _ = caddy.Version()
	if c.Changed("address") || c.Changed("config") || c.Changed("cluster") {
		report, err := ask[StatusReport](c, http.MethodGet, "/etcd/status", c.query())
		if err != nil {
			return err
		}
		for name, s := range report.Clusters {
			v.Clusters[name] = s.Version
		}
	}
	return show(c, v, versions.table)
}

func (v versions) table() string {
	rows := [][2]string{{"caddy-etcd", v.Plugin}, {"caddy", v.Caddy}, {"etcd", v.Etcd}}
	for _, name := range slices.Sorted(maps.Keys(v.Clusters)) {
		rows = append(rows, [2]string{fmt.Sprintf("cluster %q", name), v.Clusters[name]})
	}
	return tableOf("PART\tVERSION", rows, false, func(row [2]string) string { return row[0] + "\t" + cell(row[1]) })
}

// ModuleVersion returns the version of a Go module in this binary.
func ModuleVersion(path string) string {
	if build, ok := debug.ReadBuildInfo(); ok {
		for _, module := range append(build.Deps, &build.Main) {
			if module.Path == path {
				return cmp.Or(module.Replace, module).Version
			}
		}
	}
	return "unknown"
}
