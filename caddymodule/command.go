package caddymodule

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/caddyserver/caddy/v2"
	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"
)

func init() {
	caddycmd.RegisterCommand(caddycmd.Command{
		Name:  "etcd",
		Short: "Commands for the etcd proxy of a running Caddy",
		CobraFunc: func(cmd *cobra.Command) {
			cmd.PersistentFlags().String("address", "", "The address of the admin API, if it is not the default")
			cmd.PersistentFlags().StringP("config", "c", "", "A config file from which to take that address")
			cmd.PersistentFlags().StringP("adapter", "a", "", "The adapter for that file")
			cmd.AddCommand(&cobra.Command{
				Use:   "status",
				Short: "Prints the state of each cluster and its members",
				Args:  cobra.NoArgs,
				RunE:  adminCommand(func(caddycmd.Flags) (string, string) { return http.MethodGet, "/etcd/status" }),
			})
			promote := &cobra.Command{
				Use:   "promote [--replace <member>] [--cluster <name>]",
				Short: "Makes this standby a voter, and waits until it is one",
				Args:  cobra.NoArgs,
				RunE:  adminCommand(promoteRequest),
			}
			promote.Flags().String("replace", "", "The name or ID of a dead member to remove first")
			promote.Flags().String("cluster", "", "The cluster, if it is not the unnamed one")
			cmd.AddCommand(promote)
		},
	})
}

func promoteRequest(flags caddycmd.Flags) (method, uri string) {
	query := url.Values{}
	for _, name := range []string{"replace", "cluster"} {
		if flags.Changed(name) {
			query.Set(name, flags.String(name))
		}
	}
	return http.MethodPost, "/etcd/promote?" + query.Encode()
}

// adminCommand makes a request whose answer is a status report, and prints that.
func adminCommand(request func(caddycmd.Flags) (method, uri string)) func(*cobra.Command, []string) error {
	return caddycmd.WrapCommandFuncForCobra(func(flags caddycmd.Flags) (int, error) {
		address, err := caddycmd.DetermineAdminAPIAddress(flags.String("address"), nil, flags.String("config"), flags.String("adapter"))
		if err != nil {
			return caddy.ExitCodeFailedStartup, err
		}
		method, uri := request(flags)
		resp, err := caddycmd.AdminAPIRequest(address, method, uri, nil, nil)
		// The promotion goes on, and asking again waits for the same one.
		for err == nil && resp.StatusCode == http.StatusAccepted {
			_ = resp.Body.Close()
			fmt.Fprintln(os.Stderr, "still catching up")
			resp, err = caddycmd.AdminAPIRequest(address, method, uri, nil, nil)
		}
		if err != nil {
			return caddy.ExitCodeFailedStartup, err
		}
		defer resp.Body.Close()
		var report statusReport
		if err = json.NewDecoder(resp.Body).Decode(&report); err == nil {
			err = report.print(os.Stdout)
		}
		if err != nil {
			return caddy.ExitCodeFailedStartup, err
		}
		return caddy.ExitCodeSuccess, nil
	})
}

func (r statusReport) print(out io.Writer) error {
	var summary, members, faults strings.Builder
	for _, name := range slices.Sorted(maps.Keys(r.Clusters)) {
		s := r.Clusters[name]
		fmt.Fprintf(&summary, "%s\t%t\t%s\t%d\t%d\t%d\t%d\t%d\t%d\t%d\n", name, s.Ready, s.Role,
			s.Revision, s.UpstreamRevision-s.Revision, s.CompactRevision, s.Watches, s.CatchingUp, s.Streams, s.Leases)
		for _, m := range s.Members {
			fmt.Fprintf(&members, "%s\t%s\t%s\t%s\t%t\t%t\n", name, printable(m.Name), m.ID,
				printable(strings.Join(m.ClientURLs, ",")), m.Learner, m.Current)
		}
		if !s.Ready {
			fmt.Fprintf(&faults, "\n%s is not ready: %s\n", name, printable(s.Reason))
		}
		if s.MemberRefused != "" {
			fmt.Fprintf(&faults, "\n%s's own member is refused: %s\n", name, printable(s.MemberRefused))
		}
	}
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprint(table,
		"CLUSTER\tREADY\tROLE\tREVISION\tLAG\tCOMPACTED\tWATCHES\tCATCHING UP\tSTREAMS\tLEASES\n", summary.String(),
		"\nCLUSTER\tMEMBER\tID\tCLIENT URLS\tLEARNER\tIN USE\n", members.String(), faults.String())
	return table.Flush()
}

// printable keeps somebody else's text from steering the terminal.
func printable(s string) string {
	if strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) }) {
		return strconv.Quote(s)
	}
	return s
}
