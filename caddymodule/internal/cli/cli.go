// Package cli is the "caddy etcd" commands. All but grpc-proxy are clients of the admin API, and
// the exported types are the answers that they expect from it.
package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strconv"
	"unicode/utf16"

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
			disconnect := adminCommand("disconnect <client>", "Ends a client's streams and waiting calls", runDisconnect)
			disconnect.Args = cobra.ExactArgs(1)
			cmd.AddCommand(
				status, promote, disconnect, topCommand(), versionCommand(), grpcProxyCommand(),
				adminCommand("console", "Prints a link into the console, for use while etcd's auth is off", runConsole),
				listCommand("clients", "Lists the clients, busiest first", clientsTable, "sort"),
				listCommand("watches", "Lists the open watches", watchesTable, "client", "prefix"),
				listCommand("leases", "Lists the leases in use, with their keys and locks", leasesTable, "client"),
				listCommand("keys", "Lists the hottest keys, and the largest prefixes", keysTable, "prefix"),
			)
		},
	})
}

// An adminClient is a command's way to a running Caddy.
type adminClient struct {
	caddycmd.Flags
	address string
}

// adminCommand returns a command that talks to a running Caddy.
func adminCommand(use, short string, run func(adminClient) error) *cobra.Command {
	cmd := &cobra.Command{Use: use, Short: short, Args: cobra.NoArgs}
	cmd.RunE = caddycmd.WrapCommandFuncForCobra(func(flags caddycmd.Flags) (int, error) {
		address, err := caddycmd.DetermineAdminAPIAddress(flags.String("address"), nil, flags.String("config"), flags.String("adapter"))
		if err == nil {
			err = run(adminClient{flags, address})
		}
		if err != nil {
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

// query has --cluster and the named flags as parameters, if they were given.
func (c adminClient) query(flags ...string) url.Values {
	query := url.Values{}
	for _, name := range append(flags, "cluster") {
		if c.Changed(name) {
			query.Set(name, c.String(name))
		}
	}
	return query
}

// ask makes a request, and decodes its answer.
func ask[T any](c adminClient, method, path string, query url.Values) (answer T, _ error) {
	uri := path + "?" + query.Encode()
	resp, err := caddycmd.AdminAPIRequest(c.address, method, uri, nil, nil)
	// A promotion goes on, and asking again waits for the same one.
	for err == nil && resp.StatusCode == http.StatusAccepted {
		_ = resp.Body.Close()
		fmt.Fprintln(os.Stderr, "still catching up")
		resp, err = caddycmd.AdminAPIRequest(c.address, method, uri, nil, nil)
	}
	if err != nil {
		return answer, err
	}
	defer resp.Body.Close()
	return answer, json.NewDecoder(resp.Body).Decode(&answer)
}

// askAndShow is ask and show.
func askAndShow[T any](c adminClient, method, path string, query url.Values, table func(T) string) error {
	answer, err := ask[T](c, method, path, query)
	if err != nil {
		return err
	}
	return show(c, answer, table)
}

// show prints an answer as a table, or with --json as JSON.
func show[T any](c adminClient, answer T, table func(T) string) error {
	if c.Bool("json") {
		return printJSON(answer)
	}
	_, err := fmt.Print(table(answer))
	return err
}

func printJSON(answer any) error {
	text, err := json.MarshalIndent(answer, "", "  ")
	if err != nil {
		return err
	}
	// JSON leaves some characters as they are that a terminal would obey.
	var out bytes.Buffer
	for _, r := range string(text) + "\n" {
		if r == '\n' || strconv.IsPrint(r) {
			out.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&out, `\u%04x`, unit)
		}
	}
	_, err = out.WriteTo(os.Stdout)
	return err
}
