package caddymodule

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/console"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/site"
)

func init() {
	caddy.RegisterModule(Console{})
	registerHandler("etcd_console", func() handlerSyntax { return new(Console) })
}

// consoles holds a *console.Console by its *cluster.Cluster.
var consoles = caddy.NewUsagePool()

// Console is a web page that shows a cluster's health, clients and keys. It is read-only but for
// disconnecting a client. With etcd's auth on, it asks for an etcd login. With auth off, it serves
// only requests that Caddy has authenticated, or that are from loopback and for a loopback host.
//
// It stands at the root, or under the path of a matcher around it. A request for any other path
// goes to the next handler.
type Console struct {
	// Cluster names a cluster of the etcd app. Default: "default".
	Cluster string `json:"cluster,omitempty"`

	site    *site.Site
	log     *zap.Logger
	cluster *cluster.Cluster
	console *console.Console
	// prefixes can be found only once the whole server is provisioned.
	prefixes func() []string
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
	shared, err := clusterOf(ctx, h.Cluster)
	if err != nil {
		return err
	}
	if h.site, err = site.New(ctx, fmt.Sprintf("etcd_console %q", shared.name)); err != nil {
		return err
	}
	pooled, _, err := consoles.LoadOrNew(shared.Cluster, func() (caddy.Destructor, error) { return console.New(shared.name, shared.Cluster), nil })
	if err != nil {
		return err
	}
	h.cluster, h.console, h.log = shared.Cluster, pooled.(*console.Console), ctx.Logger().With(zap.String("cluster", shared.name))
	h.site.OnStart(h.console.Start)

	server := ctx.Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	h.prefixes = sync.OnceValue(func() []string {
		prefixes, _ := h.prefixesIn(server, server.Routes, nil)
		return prefixes
	})
	return nil
}

// prefixesIn returns the paths in the matchers of the routes that lead to h, without their last
// slash and wildcard, and whether any route does. Invoked is the named routes on the way here.
func (h *Console) prefixesIn(server *caddyhttp.Server, routes caddyhttp.RouteList, invoked []string) (prefixes []string, found bool) {
	for _, route := range routes {
		for _, handler := range route.Handlers {
			var inner []string
			var leads bool
			switch handler := handler.(type) {
			case *Console:
				leads = handler == h
			case *caddyhttp.Subroute:
				inner, leads = h.prefixesIn(server, handler.Routes, invoked)
			case *caddyhttp.Invoke:
				if named := server.NamedRoutes[handler.Name]; named != nil && !slices.Contains(invoked, handler.Name) {
					inner, leads = h.prefixesIn(server, caddyhttp.RouteList{*named}, append(invoked, handler.Name))
				}
			}
			if leads {
				prefixes, found = slices.Concat(prefixes, inner, pathsOf(route)), true
			}
		}
	}
	return prefixes, found
}

func pathsOf(route caddyhttp.Route) (paths []string) {
	for _, matcher := range slices.Concat(route.MatcherSets...) {
		if patterns, ok := matcher.(*caddyhttp.MatchPath); ok {
			for _, pattern := range *patterns {
				paths = append(paths, strings.TrimRight(pattern, "/*"))
			}
		}
	}
	return paths
}

// Cleanup ends the tails that no newer handler has taken over.
func (h *Console) Cleanup() error {
	var err error
	if h.console != nil {
		_, err = consoles.Delete(h.cluster)
	}
	return errors.Join(err, h.site.Close())
}

func (h *Console) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	route, ours := console.RouteOf(r, h.prefixes())
	if !ours {
		return next.ServeHTTP(w, r)
	}
	r, done := h.site.Admit(r, route.Lasting())
	defer done()
	ctx := r.Context()
	user, _ := ctx.Value(caddy.ReplacerCtxKey).(*caddy.Replacer).GetString("http.auth.user.id")
	ip, _ := caddyhttp.GetVar(ctx, caddyhttp.ClientIPVarKey).(string)
	original := ctx.Value(caddyhttp.OriginalRequestCtxKey).(http.Request)
	h.console.Serve(w, console.Request{Request: r, Route: route, OriginalPath: original.URL.Path, CaddyUser: user, ClientIP: ip, Log: h.log})
	return nil
}

var (
	_ caddy.Provisioner           = (*Console)(nil)
	_ caddy.CleanerUpper          = (*Console)(nil)
	_ caddyhttp.MiddlewareHandler = (*Console)(nil)
	_ caddyfile.Unmarshaler       = (*Console)(nil)
)
