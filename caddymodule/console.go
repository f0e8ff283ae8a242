package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cli"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/site"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/web/console"
)

func init() {
	caddy.RegisterModule(Console{})
	registerHandler("etcd_console", 0, func() handlerSyntax { return new(Console) })
}

// consoles holds a *sharedConsole by its *cluster.Cluster.
var consoles = caddy.NewUsagePool()

type sharedConsole struct {
	*console.Console
	task
}

// consolePages holds the []site.Page of each *Console whose config has started.
var consolePages sync.Map

// Console is a web page that shows a cluster's health, clients and keys. It is read-only but for
// disconnecting a client. With etcd's auth on, it asks for an etcd login. With auth off, it lets in
// whoever has a link from "caddy etcd console", and users that Caddy has authenticated.
//
// It stands at the root, or under the path of a matcher around it. A request for any other path
// goes to the next handler.
type Console struct {
	// Cluster names a cluster of the etcd app. Default: "default".
	Cluster string `json:"cluster,omitempty"`

	site    *site.Site
	log     *zap.Logger
	cluster *sharedCluster
	console *sharedConsole
}

// CaddyModule returns the Caddy module information.
func (Console) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.etcd_console", New: func() caddy.Module { return new(Console) }}
}

// UnmarshalCaddyfile parses:
//
//	etcd_console [<matcher>] {
//		cluster <name>
//	}
func (h *Console) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	return options{"cluster": text(&h.Cluster)}.parseBlock(d)
}

// Provision sets the handler up.
func (h *Console) Provision(ctx caddy.Context) error {
	config, err := configOf(ctx, h.Cluster)
	if err != nil {
		return err
	}
	shared := config.shared
	h.site, err = site.New(ctx, fmt.Sprintf("etcd_console %q", shared.name))
	if err != nil {
		return err
	}
	// The mirror of a cluster with auth on needs a credential, so a proxy that has none expects no auth.
	hasCredential := config.Username != "" || config.TLS != nil && config.TLS.Cert != ""
	pooled, _, _ := consoles.LoadOrNew(shared.Cluster, func() (caddy.Destructor, error) {
		return &sharedConsole{Console: console.New(shared.name, shared.Cluster, hasCredential)}, nil
	})
	h.cluster, h.console, h.log = shared, pooled.(*sharedConsole), ctx.Logger().With(zap.String("cluster", shared.name))

	h.site.OnStart(func() {
		h.console.start(shared, h.console.Run)
		consolePages.Store(h, h.site.Pages())
	})
	return nil
}

// Cleanup ends the tails that no newer handler has taken over.
func (h *Console) Cleanup() error {
	consolePages.Delete(h)
	var err error
	if h.console != nil {
		_, err = consoles.Delete(h.cluster.Cluster)
	}
	return errors.Join(err, h.site.Close())
}

func (h *Console) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	route, ours := console.RouteOf(r, h.site.Prefixes())
	if !ours {
		return next.ServeHTTP(w, r)
	}
	if refusal := h.site.Refusal(r); refusal != nil {
		return refusal.ServeHTTP(w, r)
	}
	r, done := h.site.Admit(r, route.Lasting())
	defer done()
	h.console.Serve(w, console.Request{
		Request: r, Route: route, OriginalPath: site.OriginalPath(r), CaddyUser: site.User(r), ClientIP: site.ClientIP(r), Log: h.log,
	})
	return nil
}

// serveConsoleLinks makes a link for each console of the cluster that r names, or else of all.
func serveConsoleLinks(w http.ResponseWriter, r *http.Request) error {
	only := r.URL.Query().Get("cluster")
	if only != "" && runningClusters()[only] == nil {
		return errNoCluster(only)
	}
	var links []cli.ConsoleLink
	for key, pages := range consolePages.Range {
		h := key.(*Console)
		if only != "" && only != h.cluster.name {
			continue
		}
		for _, page := range pages.([]site.Page) {
			links = append(links, cli.ConsoleLink{Cluster: h.cluster.name, URL: page.URL, Socket: page.Socket, Link: h.console.Link(page.URL)})
		}
	}
	if len(links) == 0 {
		return caddy.APIError{HTTPStatus: http.StatusNotFound, Err: errors.New("there is no such console; add a site with etcd_console to the config, and reload")}
	}
	order := func(a, b cli.ConsoleLink) int {
		return cmp.Or(cmp.Compare(a.Cluster, b.Cluster), cmp.Compare(a.URL, b.URL), cmp.Compare(a.Socket, b.Socket))
	}
	slices.SortFunc(links, order)
	links = slices.CompactFunc(links, func(a, b cli.ConsoleLink) bool { return order(a, b) == 0 })
	w.Header().Set("Cache-Control", "no-store")
	return writeJSON(w, http.StatusOK, cli.ConsoleLinks{Consoles: links})
}

var (
	_ caddy.Provisioner           = (*Console)(nil)
	_ caddy.CleanerUpper          = (*Console)(nil)
	_ caddyhttp.MiddlewareHandler = (*Console)(nil)
	_ caddyfile.Unmarshaler       = (*Console)(nil)
)
