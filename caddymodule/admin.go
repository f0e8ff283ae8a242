package caddymodule

import (
	"encoding/json"
	"fmt"
	"net/http"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyetcd/caddy-etcd/internal/cluster"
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

func serveStatus(w http.ResponseWriter, _ *http.Request) error {
	report := statusReport{Clusters: map[string]cluster.Status{}}
	for name, c := range runningClusters() {
		report.Clusters[name] = c.Status()
	}
	w.Header().Set("Content-Type", "application/json")
	return json.NewEncoder(w).Encode(report)
}

var (
	_ caddy.AdminRouter = (*adminAPI)(nil)
	_ caddy.Provisioner = (*adminAPI)(nil)
)
