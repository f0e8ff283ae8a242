package cli

import (
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/inspect"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

var listFlags = map[string]string{
	"limit":  "How many to list (default 1000)",
	"sort":   "The column to sort by, such as calls or bytes_out (default rate)",
	"client": "Only this client's, such as user:alice",
	"prefix": "Only under this prefix",
}

// listCommand returns the command for the route of the same name, whose parameters are flags.
func listCommand[T any](name, short string, table func(T, io.Writer) error, flags ...string) *cobra.Command {
	flags = append(flags, "limit")
	cmd := adminCommand(name, short, func(c adminClient) error {
		return askAndShow(c, http.MethodGet, "/etcd/"+name, c.query(flags...), table)
	})
	for _, flag := range flags {
		cmd.Flags().String(flag, "", listFlags[flag])
	}
	return cmd
}

// A Disconnection is the answer of POST /etcd/disconnect.
type Disconnection struct {
	Client account.Name `json:"client"`
	// Ended counts the streams and waiting calls.
	Ended int `json:"ended"`
}

func runDisconnect(c adminClient) error {
	query := c.query()
	query.Set("client", c.Arg(0))
	return askAndShow(c, http.MethodPost, "/etcd/disconnect", query, func(d Disconnection, out io.Writer) error {
		return writeTable(out, "CLIENT\tENDED", []Disconnection{d}, false, func(d Disconnection) string {
			return fmt.Sprintf("%s\t%d", cell(d.Client), d.Ended)
		})
	})
}

func printClients(list inspect.ClientList, out io.Writer) error {
	const header = "CLIENT\tCALLS/S\tCONNECTIONS\tSTREAMS\tWATCHES\tLEASES\tCALLS\tWRITES\tREFUSED\tIN\tOUT\tHOT KEY"
	return writeTable(out, header, list.Clients, list.Truncated, func(c inspect.Client) string {
		return fmt.Sprintf("%s\t%.1f\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%s\t%s\t%s", cell(c.Name), c.Rate, c.Connections, c.Streams, c.Watches, c.Leases,
			c.Calls, c.Writes, c.Refused, sizeCell(c.BytesIn), sizeCell(c.BytesOut), cell(c.HotKey))
	})
}

func printWatches(list inspect.WatchList, out io.Writer) error {
	return writeTable(out, "CLIENT\tKEY\tRANGE END\tREVISION", list.Watches, list.Truncated, func(w inspect.Watch) string {
		return fmt.Sprintf("%s\t%s\t%s\t%d", cell(w.Client), cell(w.Key), cell(w.RangeEnd), w.Revision)
	})
}

func printLeases(list inspect.LeaseList, out io.Writer) error {
	const keysShown = 3
	return writeTable(out, "ID\tCLIENT\tTTL\tHOLDS\tWAITS FOR\tKEYS", list.Leases, list.Truncated, func(l inspect.Lease) string {
		byHeld := map[bool][]keyspace.Text{}
		for _, lock := range l.Locks {
			byHeld[lock.Held] = append(byHeld[lock.Held], lock.Name)
		}
		keys := cell(l.Keys[:min(len(l.Keys), keysShown)]...)
		if l.KeyCount > keysShown {
			keys += fmt.Sprintf(" and %d more", l.KeyCount-keysShown)
		}
		return strings.Join([]string{l.ID, cell(l.Client), fmt.Sprintf("%ds", l.TTL), cell(byHeld[true]...), cell(byHeld[false]...), keys}, "\t")
	})
}

func printHotKeys(keys []inspect.HotKey, out io.Writer) error {
	return writeTable(out, "HOT KEY\tREADS\tWRITES\tMOSTLY BY", keys, false, func(k inspect.HotKey) string {
		return fmt.Sprintf("%s\t%d\t%d\t%s", cell(k.Key), k.Reads, k.Writes, cell(k.Client))
	})
}

func printKeys(list inspect.KeyList, out io.Writer) error {
	if err := printHotKeys(list.Hot, out); err != nil {
		return err
	}
	_, _ = fmt.Fprintln(out)
	return writeTable(out, "PREFIX\tKEYS\tSIZE", list.Sizes, list.Truncated, func(s inspect.Size) string {
		return fmt.Sprintf("%s\t%d\t%s", cell(s.Prefix), s.Keys, sizeCell(s.Bytes))
	})
}

func sizeCell(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
