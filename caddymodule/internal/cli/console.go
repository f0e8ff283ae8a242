package cli

import (
	"fmt"
	"net/http"
	"os"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/web/console"
)

// ConsoleLinks is the answer of POST /etcd/console.
type ConsoleLinks struct {
	Consoles []ConsoleLink `json:"consoles"`
}

// A ConsoleLink leads to one page of a console.
type ConsoleLink struct {
	Cluster string `json:"cluster"`
	URL     string `json:"url"`
	// Socket is the Unix socket behind which URL is, if the server has no port.
	Socket string `json:"socket,omitempty"`
	// Link is URL with a ticket.
	Link string `json:"link"`
}

// runConsole prints only the links to standard output, one on a line, so that a script can hand them to a browser.
func runConsole(c adminClient) error {
	links, err := ask[ConsoleLinks](c, http.MethodPost, "/etcd/console", c.query())
	if err != nil {
		return err
	}
	if c.Bool("json") {
		return printJSON(links)
	}
	for _, l := range links.Consoles {
		if l.Socket != "" {
			fmt.Fprintf(os.Stderr, "The next console is on the socket %s. Open it your usual way, and paste this link into its page.\n", l.Socket)
		}
		if _, err := fmt.Println(l.Link); err != nil {
			return err
		}
	}
	fmt.Fprintf(os.Stderr, "A link lets one browser in, within %.0f minutes. If etcd's auth is on, the page asks for a login instead.\n", console.TicketLife.Minutes())
	return nil
}
