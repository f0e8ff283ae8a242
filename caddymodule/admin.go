package caddymodule

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cli"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/standby"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/web/health"
)

func init() {
	caddy.RegisterModule(adminAPI{})
}

// adminAPI serves /etcd/ on Caddy's admin endpoint.
type adminAPI struct{}

// CaddyModule returns the Caddy module information.
func (adminAPI) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "admin.api.etcd", New: func() caddy.Module { return new(adminAPI) }}
}

// Provision keeps the metrics on an admin endpoint whose config went on to fail.
func (*adminAPI) Provision(ctx caddy.Context) error { return registerMetrics(ctx) }

// Routes returns the admin routes.
func (*adminAPI) Routes() []caddy.AdminRoute {
	return []caddy.AdminRoute{
		adminRoute(http.MethodGet, "/etcd/status", serveStatus),
		adminRoute(http.MethodPost, "/etcd/promote", servePromote),
		adminRoute(http.MethodPost, "/etcd/console", serveConsoleLinks),
		clusterRoute(http.MethodGet, "/etcd/clients", listClients, "limit", "sort"),
		clusterRoute(http.MethodGet, "/etcd/watches", listWatches, "limit", "client", "prefix"),
		clusterRoute(http.MethodGet, "/etcd/leases", listLeases, "limit", "client"),
		clusterRoute(http.MethodGet, "/etcd/keys", listKeys, "limit", "prefix", "sizes"),
		clusterRoute(http.MethodPost, "/etcd/disconnect", disconnect, "client"),
	}
}

func adminRoute(method, path string, serve caddy.AdminHandlerFunc) caddy.AdminRoute {
	return caddy.AdminRoute{Pattern: path, Handler: caddy.AdminHandlerFunc(func(w http.ResponseWriter, r *http.Request) error {
		if r.Method != method {
			w.Header().Set("Allow", method)
			return caddy.APIError{HTTPStatus: http.StatusMethodNotAllowed, Err: fmt.Errorf("%s takes %s", path, method)}
		}
		return serve(w, r)
	})}
}

// promoteWait is how long a request waits for a learner to catch up. It is then
// answered 202, and the promotion goes on.
const promoteWait = 2 * time.Minute

func servePromote(w http.ResponseWriter, r *http.Request) error {
	query := r.URL.Query()
	for name, values := range query {
		// A mistyped replace must not turn a replacement into an addition.
		if name != "cluster" && name != "replace" || len(values) != 1 || values[0] == "" {
			return badRequest("bad parameter %q; give replace and cluster at most once, with a value", name)
		}
	}
	name := cmp.Or(query.Get("cluster"), defaultCluster)
	c := runningClusters()[name]
	if c == nil {
		return errNoCluster(name)
	}
	node := c.Standby()
	if node == nil {
		return caddy.APIError{HTTPStatus: http.StatusConflict, Err: fmt.Errorf("etcd %q has no standby block, so this node cannot host a member", name)}
	}
	ctx, cancel := context.WithTimeout(r.Context(), promoteWait)
	defer cancel()
	switch err := node.Promote(ctx, query.Get("replace")); {
	case err == nil:
		return writeStatus(w, r, http.StatusOK)
	case errors.Is(err, standby.ErrRefused):
		return caddy.APIError{HTTPStatus: http.StatusConflict, Err: err}
	case ctx.Err() != nil:
		return writeStatus(w, r, http.StatusAccepted)
	default:
		return caddy.APIError{HTTPStatus: http.StatusBadGateway, Err: err}
	}
}

func errNoCluster(name string) error {
	return caddy.APIError{HTTPStatus: http.StatusNotFound, Err: fmt.Errorf("there is no etcd cluster named %q", name)}
}

func serveStatus(w http.ResponseWriter, r *http.Request) error {
	return writeStatus(w, r, http.StatusOK)
}

// whileRunning makes a status not ready once Caddy has been told to exit.
func whileRunning(s cluster.Status) cluster.Status {
	if caddy.Exiting() {
		s.Ready, s.Reason = false, health.ErrDraining.Error()
	}
	return s
}

// writeStatus reports on the cluster that r names, or else on all.
func writeStatus(w http.ResponseWriter, r *http.Request, code int) error {
	only := r.URL.Query().Get("cluster")
	report := cli.StatusReport{Clusters: map[string]cluster.Status{}}
	for name, c := range runningClusters() {
		if only == "" || only == name {
			report.Clusters[name] = whileRunning(c.Inspect(r.Context()))
		}
	}
	if only != "" && len(report.Clusters) == 0 {
		return errNoCluster(only)
	}
	return writeJSON(w, code, report)
}

func writeJSON[T any](w http.ResponseWriter, code int, answer T) error {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	return json.NewEncoder(w).Encode(answer)
}

var (
	_ caddy.AdminRouter = (*adminAPI)(nil)
	_ caddy.Provisioner = (*adminAPI)(nil)
)
