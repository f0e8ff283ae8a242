package caddymodule

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/spf13/cobra"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/web/console"
)

// consolePages holds the []consolePage of each *Console whose config has started.
var consolePages sync.Map

// consoleLinks is the answer of POST /etcd/console.
type consoleLinks struct {
	Consoles []consoleLink `json:"consoles"`
}

type consoleLink struct {
	Cluster string `json:"cluster"`
	consolePage
	// Link is URL with a ticket.
	Link string `json:"link"`
}

// serveConsoleLinks makes a link for each console of the cluster that r names, or else of all.
func serveConsoleLinks(w http.ResponseWriter, r *http.Request) error {
	only := r.URL.Query().Get("cluster")
	if only != "" && runningClusters()[only] == nil {
		return errNoCluster(only)
	}
	var links []consoleLink
	for key, pages := range consolePages.Range {
		h := key.(*Console)
		if only != "" && only != h.cluster.name {
			continue
		}
		for _, page := range pages.([]consolePage) {
			links = append(links, consoleLink{h.cluster.name, page, h.console.Link(page.URL)})
		}
	}
	if len(links) == 0 {
		return caddy.APIError{HTTPStatus: http.StatusNotFound, Err: errors.New("there is no such console; add a site with etcd_console to the config, and reload")}
	}
	order := func(a, b consoleLink) int {
		return cmp.Or(cmp.Compare(a.Cluster, b.Cluster), cmp.Compare(a.URL, b.URL), cmp.Compare(a.Socket, b.Socket))
	}
	slices.SortFunc(links, order)
	links = slices.CompactFunc(links, func(a, b consoleLink) bool { return order(a, b) == 0 })
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	return json.NewEncoder(w).Encode(consoleLinks{links})
}

func consoleCommand() *cobra.Command {
	return adminCommand("console", "Prints a link into the console, for use while etcd's auth is off", func(c adminClient) error {
		_, err := askAndShow(c, http.MethodPost, "/etcd/console", c.query(), consoleLinks.print)
		return err
	})
}

// print writes only the links to out, one on a line, so that a script can hand them to a browser.
func (l consoleLinks) print(out io.Writer) error {
	for _, c := range l.Consoles {
		if c.Socket != "" {
			fmt.Fprintf(os.Stderr, "The next console is on the socket %s. Open it your usual way, and paste this link into its page.\n", c.Socket)
		}
		if _, err := fmt.Fprintln(out, c.Link); err != nil {
			return err
		}
	}
	fmt.Fprintf(os.Stderr, "A link lets one browser in, within %.0f minutes. If etcd's auth is on, the page asks for a login instead.\n", console.TicketLife.Minutes())
	return nil
}
