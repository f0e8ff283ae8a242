package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/inspect"
	"github.com/caddyetcd/caddy-etcd/internal/account"
)

const (
	minTopInterval = 100 * time.Millisecond
	// topCandidates is how many of the busiest clients of the last minute are compared between frames.
	topCandidates = "200"
	// topRows is the length of each list, where no terminal limits it.
	topRows = 20

	clearScreen = "\x1b[H\x1b[2J"
)

func topCommand() *cobra.Command {
	cmd := adminCommand("top [--interval <duration>] [--once]", "Shows the busiest clients and the hottest keys, live", runTop)
	cmd.Long = cmd.Short + ".\n\nWith --json, or if the output is not a terminal, it prints once, unless --interval is given."
	cmd.Flags().Duration("interval", 2*time.Second, "The time between updates")
	cmd.Flags().Bool("once", false, "Print once, and exit")
	return cmd
}

// A frame is what top shows at one time.
type frame struct {
	Time    time.Time        `json:"time"`
	Clients []inspect.Client `json:"clients"`
	Hot     []inspect.HotKey `json:"hot"`
}

func runTop(c adminClient) error {
	interval, err := c.GetDuration("interval")
	if err != nil || interval < minTopInterval {
		return errors.Join(err, fmt.Errorf("--interval must be at least %s", minTopInterval))
	}
	onScreen := term.IsTerminal(int(os.Stdout.Fd())) && !c.Bool("json")
	once := c.Bool("once") || !onScreen && !c.Changed("interval")
	table := func(f frame) string { return f.table(topRows) }
	if onScreen && !once {
		table = frame.screen
	}
	for last := (frame{}); ; time.Sleep(interval) {
		next, err := readFrame(c)
		if err != nil {
			return err
		}
		next.rateSince(last)
		if err := show(c, next, table); err != nil || once {
			return err
		}
		last = next
	}
}

func readFrame(c adminClient) (frame, error) {
	query := c.query()
	query.Set("limit", topCandidates)
	clients, err := ask[inspect.ClientList](c, http.MethodGet, "/etcd/clients", query)
	if err != nil {
		return frame{}, err
	}
	at := time.Now()
	query.Set("sizes", "false")
	keys, err := ask[inspect.KeyList](c, http.MethodGet, "/etcd/keys", query)
	return frame{at, clients.Clients, keys.Hot}, err
}

// rateSince replaces the proxy's slow averages with the rates since the last frame.
func (f frame) rateSince(last frame) {
	calls := map[account.Name]int64{}
	for _, c := range last.Clients {
		calls[c.Name] = c.Calls
	}
	for i, c := range f.Clients {
		if before, known := calls[c.Name]; known && before <= c.Calls {
			f.Clients[i].Rate = float64(c.Calls-before) / f.Time.Sub(last.Time).Seconds()
		}
	}
	slices.SortStableFunc(f.Clients, func(a, b inspect.Client) int { return cmp.Compare(b.Rate, a.Rate) })
}

func (f frame) table(rows int) string {
	clients := inspect.ClientList{Clients: f.Clients[:min(len(f.Clients), rows)]}
	return f.Time.Format(time.TimeOnly) + "\n\n" + clientsTable(clients) + "\n" + hotKeysTable(f.Hot[:min(len(f.Hot), rows)])
}

// screen fills the terminal.
func (f frame) screen() string {
	const otherLines = 6
	width, height, err := term.GetSize(int(os.Stdout.Fd()))
	if err != nil || width == 0 {
		return f.table(topRows)
	}
	var screen strings.Builder
	for line := range strings.Lines(f.table(max(1, (height-otherLines)/2))) {
		fmt.Fprintf(&screen, "%.*s\n", width, strings.TrimSuffix(line, "\n"))
	}
	return clearScreen + screen.String()
}
