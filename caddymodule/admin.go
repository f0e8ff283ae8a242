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

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/standby"
)

func init() {
	caddy.RegisterModule(adminAPI{})
}

// adminAPI serves /etcd/ on Caddy's admin endpoint.
type adminAPI struct{}

type statusReport struct {
	Clusters map[string]cluster.Status `json:"clusters"`
}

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
			return caddy.APIError{HTTPStatus: http.StatusBadRequest, Err: fmt.Errorf("bad parameter %q; give replace and cluster at most once, with a value", name)}
		}
	}
	name := cmp.Or(query.Get("cluster"), defaultCluster)
	c := runningClusters()[name]
	if c == nil {
		return caddy.APIError{HTTPStatus: http.StatusNotFound, Err: fmt.Errorf("there is no etcd cluster named %q", name)}
	}
	node := c.Standby()
	if node == nil {
		return caddy.APIError{HTTPStatus: http.StatusConflict, Err: fmt.Errorf("etcd %q has no standby block, so this node cannot host a member", name)}
	}
	ctx, cancel := context.WithTimeout(r.Context(), promoteWait)
	defer cancel()
	switch err := node.Promote(ctx, query.Get("replace")); {
	case err == nil:
		return writeStatus(w, http.StatusOK)
	case errors.Is(err, standby.ErrRefused):
		return caddy.APIError{HTTPStatus: http.StatusConflict, Err: err}
	case ctx.Err() != nil:
		return writeStatus(w, http.StatusAccepted)
	default:
		return caddy.APIError{HTTPStatus: http.StatusBadGateway, Err: err}
	}
}

func serveStatus(w http.ResponseWriter, _ *http.Request) error { return writeStatus(w, http.StatusOK) }

func writeStatus(w http.ResponseWriter, code int) error {
	report := statusReport{Clusters: map[string]cluster.Status{}}
	for name, c := range runningClusters() {
		report.Clusters[name] = c.Status()
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(code)
	return json.NewEncoder(w).Encode(report)
}

var (
	_ caddy.AdminRouter = (*adminAPI)(nil)
	_ caddy.Provisioner = (*adminAPI)(nil)
)
