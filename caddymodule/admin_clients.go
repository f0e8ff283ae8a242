package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cli"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/inspect"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
)

// An adminRequest is one about a single cluster, whose parameters are known ones.
type adminRequest struct {
	*http.Request
	cluster *sharedCluster
	query   url.Values
	limit   int
}

func (r adminRequest) client() account.Name { return account.Name(r.query.Get("client")) }

// clusterRoute answers with the JSON of what answer returns. It takes "cluster" and the given parameters.
func clusterRoute[T any](method, path string, answer func(adminRequest) (T, error), parameters ...string) caddy.AdminRoute {
	return adminRoute(method, path, func(w http.ResponseWriter, r *http.Request) error {
		req, err := readAdminRequest(r, append([]string{"cluster"}, parameters...))
		if err != nil {
			return err
		}
		result, err := answer(req)
		if err != nil {
			return err
		}
		return writeJSON(w, http.StatusOK, result)
	})
}

func readAdminRequest(r *http.Request, parameters []string) (req adminRequest, err error) {
	req = adminRequest{Request: r, limit: inspect.DefaultLimit}
	if req.query, err = url.ParseQuery(r.URL.RawQuery); err != nil {
		return req, badRequest("the query is malformed: %v", err)
	}
	for name, values := range req.query {
		if !slices.Contains(parameters, name) || len(values) > 1 {
			return req, badRequest("bad parameter %q; %s takes %s, at most once each", name, r.URL.Path, strings.Join(parameters, ", "))
		}
	}
	if text := req.query.Get("limit"); text != "" {
		if req.limit, err = strconv.Atoi(text); err != nil || req.limit < 1 || req.limit > inspect.MaxLimit {
			return req, badRequest("limit is %q, and must be a number from 1 to %d", text, inspect.MaxLimit)
		}
	}
	running, name := runningClusters(), req.query.Get("cluster")
	if name == "" && len(running) == 1 {
		name = slices.Collect(maps.Keys(running))[0]
	}
	if req.cluster = running[cmp.Or(name, defaultCluster)]; req.cluster == nil {
		return req, errNoCluster(cmp.Or(name, defaultCluster))
	}
	return req, nil
}

func badRequest(format string, args ...any) error {
	return caddy.APIError{HTTPStatus: http.StatusBadRequest, Err: fmt.Errorf(format, args...)}
}

// withoutMirror is the error of a list that needs the mirror's keys.
func withoutMirror(err error) error {
	if err == nil {
		return nil
	}
	return caddy.APIError{HTTPStatus: http.StatusServiceUnavailable, Err: errors.New(strings.ReplaceAll(err.Error(), "\n", ": "))}
}

func listClients(r adminRequest) (inspect.ClientList, error) {
	order := inspect.Order(r.query.Get("sort"))
	if !order.Valid() {
		return inspect.ClientList{}, badRequest("sort is %q, and must be the name of a column, such as calls or bytes_out", order)
	}
	return inspect.Clients(r.cluster.Cluster, inspect.ClientQuery{Limit: r.limit, Order: order}), nil
}

func listWatches(r adminRequest) (inspect.WatchList, error) {
	return inspect.Watches(r.cluster.Cluster, inspect.WatchQuery{Client: r.client(), Range: keyspace.Under(r.query.Get("prefix")), Limit: r.limit}), nil
}

func listLeases(r adminRequest) (inspect.LeaseList, error) {
	list, err := inspect.Leases(r.Context(), r.cluster.Cluster, r.client(), r.limit)
	return list, withoutMirror(err)
}

func listKeys(r adminRequest) (inspect.KeyList, error) {
	sizes, err := strconv.ParseBool(cmp.Or(r.query.Get("sizes"), "true"))
	if err != nil {
		return inspect.KeyList{}, badRequest("sizes is %q, and must be true or false", r.query.Get("sizes"))
	}
	list, err := inspect.Keys(r.Context(), r.cluster.Cluster, inspect.KeyQuery{Prefix: r.query.Get("prefix"), Limit: r.limit, NoSizes: !sizes})
	return list, withoutMirror(err)
}

func disconnect(r adminRequest) (none cli.Disconnection, _ error) {
	client := r.client()
	if client == "" {
		return none, badRequest("name a client, as in client=user:alice")
	}
	ended, known := r.cluster.Disconnect(client)
	if !known {
		return none, caddy.APIError{HTTPStatus: http.StatusNotFound, Err: fmt.Errorf(`there is no client named %q; "caddy etcd clients" lists them`, client)}
	}
	r.cluster.log.Info("disconnected a client", zap.String("client", string(client)), zap.Int("ended", ended))
	return cli.Disconnection{Client: client, Ended: ended}, nil
}
