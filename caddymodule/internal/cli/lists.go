package cli

import (
	"fmt"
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
func listCommand[T any](name, short string, table func(T) string, flags ...string) *cobra.Command {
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
	return askAndShow(c, http.MethodPost, "/etcd/disconnect", query, func(d Disconnection) string {
		return align(fmt.Sprintf("CLIENT\tENDED\n%s\t%d\n", cell(d.Client), d.Ended))
	})
}

func clientsTable(list inspect.ClientList) string {
	const header = "CLIENT\tCALLS/S\tCONNECTIONS\tSTREAMS\tWATCHES\tLEASES\tCALLS\tWRITES\tREFUSED\tIN\tOUT\tHOT KEY"
	return tableOf(header, list.Clients, list.Truncated, func(c inspect.Client) string {
		return fmt.Sprintf("%s\t%.1f\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%s\t%s\t%s", cell(c.Name), c.Rate, c.Connections, c.Streams, c.Watches, c.Leases,
			c.Calls, c.Writes, c.Refused, sizeCell(c.BytesIn), sizeCell(c.BytesOut), cell(c.HotKey))
	})
}

func watchesTable(list inspect.WatchList) string {
	return tableOf("CLIENT\tKEY\tRANGE END\tREVISION", list.Watches, list.Truncated, func(w inspect.Watch) string {
		return fmt.Sprintf("%s\t%s\t%s\t%d", cell(w.Client), cell(w.Key), cell(w.RangeEnd), w.Revision)
	})
}

func leasesTable(list inspect.LeaseList) string {
	const keysShown = 3
	return tableOf("ID\tCLIENT\tTTL\tHOLDS\tWAITS FOR\tKEYS", list.Leases, list.Truncated, func(l inspect.Lease) string {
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

func hotKeysTable(keys []inspect.HotKey) string {
	return tableOf("HOT KEY\tREADS\tWRITES\tMOSTLY BY", keys, false, func(k inspect.HotKey) string {
		return fmt.Sprintf("%s\t%d\t%d\t%s", cell(k.Key), k.Reads, k.Writes, cell(k.Client))
	})
}

func keysTable(list inspect.KeyList) string {
	return hotKeysTable(list.Hot) + "\n" + tableOf("PREFIX\tKEYS\tSIZE", list.Sizes, list.Truncated, func(s inspect.Size) string {
		return fmt.Sprintf("%s\t%d\t%s", cell(s.Prefix), s.Keys, sizeCell(s.Bytes))
	})
}

func sizeCell(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
