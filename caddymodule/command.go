package caddymodule

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"

	"github.com/caddyserver/caddy/v2"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"
)

func init() {
	caddycmd.RegisterCommand(caddycmd.Command{
		Name:  "etcd",
		Short: "Commands for the etcd proxy",
		CobraFunc: func(cmd *cobra.Command) {
			status := adminCommand("status [--check]", "Prints the state of each cluster and its members", runStatus)
			status.Flags().Bool("check", false, "Exit with 1 unless every cluster that is shown is ready")
			promote := adminCommand("promote [--replace <member>]", "Makes this standby a voter, and waits until it is one", runPromote)
			promote.Flags().String("replace", "", "The name or ID of a dead member to remove first")
			cmd.AddCommand(status, promote, grpcProxyCommand())
		},
	})
}

// adminCommand returns a command that talks to a running Caddy.
func adminCommand(use, short string, run func(caddycmd.Flags) error) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: cobra.NoArgs}
	cmd.RunE = caddycmd.WrapCommandFuncForCobra(func(flags caddycmd.Flags) (int, error) {
		if err := run(flags); err != nil {
			return caddy.ExitCodeFailedStartup, err
		}
		return caddy.ExitCodeSuccess, nil
	})
	cmd.Flags().String("address", "", "The address of the admin API, if it is not the default")
	cmd.Flags().StringP("config", "c", "", "A config file from which to take that address")
	cmd.Flags().StringP("adapter", "a", "", "The adapter for that file")
	cmd.Flags().String("cluster", "", "The name of the cluster")
	cmd.Flags().Bool("json", false, "Print JSON in place of a table")
	return cmd
}

func runStatus(flags caddycmd.Flags) error {
	report, err := showReport(flags, http.MethodGet, "/etcd/status", "cluster")
	if err != nil || !flags.Bool("check") {
		return err
	}
	if len(report.Clusters) == 0 {
		return errors.New("no etcd cluster is configured")
	}
	for name, s := range report.Clusters {
		if !s.Ready {
			return fmt.Errorf("etcd %q is not ready", name)
		}
	}
	return nil
}

func runPromote(flags caddycmd.Flags) error {
	_, err := showReport(flags, http.MethodPost, "/etcd/promote", "cluster", "replace")
	return err
}

// showReport makes a request whose answer is a status report, and prints that. The named flags
// become its parameters.
func showReport(flags caddycmd.Flags, method, path string, parameters ...string) (report statusReport, _ error) {
	address, err := caddycmd.DetermineAdminAPIAddress(flags.String("address"), nil, flags.String("config"), flags.String("adapter"))
	if err != nil {
		return report, err
	}
	query := url.Values{}
	for _, name := range parameters {
		if flags.Changed(name) {
			query.Set(name, flags.String(name))
		}
	}
	uri := path + "?" + query.Encode()
	resp, err := caddycmd.AdminAPIRequest(address, method, uri, nil, nil)
	// The promotion goes on, and asking again waits for the same one.
	for err == nil && resp.StatusCode == http.StatusAccepted {
		_ = resp.Body.Close()
		fmt.Fprintln(os.Stderr, "still catching up")
		resp, err = caddycmd.AdminAPIRequest(address, method, uri, nil, nil)
	}
	if err != nil {
		return report, err
	}
	defer resp.Body.Close()
	if err := json.NewDecoder(resp.Body).Decode(&report); err != nil {
		return report, err
	}
	if flags.Bool("json") {
		out := json.NewEncoder(os.Stdout)
		out.SetIndent("", "  ")
		return report, out.Encode(report)
	}
	return report, report.print(os.Stdout)
}
