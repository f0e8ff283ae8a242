// Package health says whether the proxy would serve a client now, in each form that etcd does: on
// pages, and by gRPC's health service. It also gives etcd's version.
package health

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// A Handler serves the requests for which IsPage is true.
type Handler struct {
	Cluster *cluster.Cluster
	// Draining reports whether the listener that a request came to is about to close.
	Draining func(*http.Request) bool
}

type page func(*Handler, http.ResponseWriter, *http.Request)

// A check is one line of /readyz or /livez, under etcd's name for it.
type check struct {
	name  string
	fault func(*cluster.Cluster) error
}

var (
	readyChecks = []check{
		{"data_corruption", corruptionFault},
		{"serializable_read", serializableFault},
		{"linearizable_read", (*cluster.Cluster).Fault},
		{"non_learner", learnerFault},
	}
	// No restart of the proxy would mend etcd, so it is alive for as long as it answers.
	liveChecks = []check{{"serializable_read", func(*cluster.Cluster) error { return nil }}}
)

var pages = func() map[string]page {
	all := map[string]page{"/health": (*Handler).serveHealth, "/version": (*Handler).serveVersion}
	add := func(root string, serve func(*Handler, http.ResponseWriter, *http.Request, []check), checks []check) {
		all[root] = func(h *Handler, w http.ResponseWriter, r *http.Request) {
			excluded := r.URL.Query()["exclude"]
			serve(h, w, r, slices.DeleteFunc(slices.Clone(checks), func(c check) bool { return slices.Contains(excluded, c.name) }))
		}
		for _, c := range checks {
			all[root+"/"+c.name] = func(h *Handler, w http.ResponseWriter, r *http.Request) { serve(h, w, r, []check{c}) }
		}
	}
	add("/readyz", (*Handler).serveReady, readyChecks)
	add("/livez", (*Handler).serveChecks, liveChecks)
	return all
}()

// IsPage reports whether r is for a health check or the version, which show no key and change nothing.
func IsPage(r *http.Request) bool { return pages[r.URL.Path] != nil }

func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "Method Not Allowed", http.StatusMethodNotAllowed)
		return
	}
	pages[r.URL.Path](h, w, r)
}

// serializableFault excuses the faults under which a member still reads its own store.
func serializableFault(c *cluster.Cluster) error {
	if fault := c.Fault(); !errors.Is(fault, rpctypes.ErrNoLeader) && learnerFault(c) == nil {
		return fault
	}
	return nil
}

func learnerFault(c *cluster.Cluster) error {
	if upstream.Is(c.Upstream.Fault(), rpctypes.ErrGRPCNotSupportedForLearner) {
		return errLearner
	}
	return nil
}

func corruptionFault(c *cluster.Cluster) error {
	if c.Corruption() != nil {
		return errCorrupt
	}
	return nil
}

var (
	// ErrDraining is why a proxy is not ready once its listener is about to close.
	ErrDraining = errors.New("the proxy is shutting down")
	errLearner  = errors.New("not supported for learner")
	errCorrupt  = errors.New("alarm activated: CORRUPT")
)

// publicReason gives only the kind of a fault. The pages need no login, and a fault's own text may
// have etcd's addresses, the proxy's user or a path. A caller on loopback is no exception, as that
// may be a relay.
func (h *Handler) publicReason(fault error) string {
	for _, public := range []error{ErrDraining, errLearner, errCorrupt, rpctypes.ErrNoLeader} {
		if errors.Is(fault, public) {
			return public.Error()
		}
	}
	switch {
	case errors.Is(fault, upstream.ErrCredential):
		return upstream.ErrCredential.Error() + call.AskOperator
	case h.Cluster.Upstream.Fault() != nil:
		return "no etcd member serves the proxy" + call.AskOperator
	case h.Cluster.Watches.Fault() != nil:
		return mirror.PublicFault(fault).Error()
	}
	return "the proxy is not ready" + call.AskOperator
}

func (h *Handler) drainingFault(r *http.Request) error {
	if h.Draining(r) {
		return ErrDraining
	}
	return nil
}

func (h *Handler) serveReady(w http.ResponseWriter, r *http.Request, checks []check) {
	h.Cluster.Upstream.CheckAlarms(r.Context())
	if fault := h.drainingFault(r); fault != nil {
		checks = append(checks, check{"shutdown", func(*cluster.Cluster) error { return fault }})
	}
	h.serveChecks(w, r, checks)
}

func (h *Handler) serveChecks(w http.ResponseWriter, r *http.Request, checks []check) {
	var lines strings.Builder
	failed := false
	for _, c := range checks {
		if fault := c.fault(h.Cluster); fault != nil {
			failed = true
			fmt.Fprintf(&lines, "[-]%s failed: %s\n", c.name, h.publicReason(fault))
		} else {
			fmt.Fprintf(&lines, "[+]%s ok\n", c.name)
		}
	}
	switch {
	case failed:
		http.Error(w, lines.String(), http.StatusServiceUnavailable)
	case r.URL.Query().Has("verbose"):
		http.Error(w, lines.String()+"ok", http.StatusOK)
	default:
		http.Error(w, "ok", http.StatusOK)
	}
}

// serveHealth answers in etcd's format, which has a string for a boolean.
func (h *Handler) serveHealth(w http.ResponseWriter, r *http.Request) {
	reason := h.unhealthy(r)
	body, _ := json.Marshal(struct { // Strings cannot fail.
		Health string `json:"health"`
		Reason string `json:"reason"`
	}{strconv.FormatBool(reason == ""), reason})
	w.Header().Set("Content-Type", "application/json")
	if reason != "" {
		w.WriteHeader(http.StatusServiceUnavailable)
		body = append(body, '\n')
	}
	_, _ = w.Write(body)
}

// unhealthy returns the reason for /health to give, in etcd's words where it has any.
func (h *Handler) unhealthy(r *http.Request) string {
	query := r.URL.Query()
	h.Cluster.Upstream.CheckAlarms(r.Context())
	for _, alarm := range h.Cluster.Upstream.Alarms() {
		if !slices.Contains(query["exclude"], alarm.Type) {
			return "ALARM " + alarm.Type
		}
	}
	switch fault := cmp.Or(h.drainingFault(r), h.Cluster.Fault()); {
	case fault == nil, query.Get("serializable") == "true": // That is a liveness probe.
		return ""
	case errors.Is(fault, rpctypes.ErrNoLeader):
		return "RAFT NO LEADER"
	default:
		return h.publicReason(fault)
	}
}

func (h *Handler) serveVersion(w http.ResponseWriter, r *http.Request) {
	via := r.Header.Values(upstream.ViaKey)
	if h.Cluster.Upstream.Looped(via) {
		http.Error(w, status.Convert(call.ErrLoop).Message(), http.StatusLoopDetected)
		return
	}
	body, err := h.Cluster.Upstream.VersionPage(r.Context(), via)
	if err != nil {
		http.Error(w, "etcd_proxy: cannot get etcd's version"+call.AskOperator, http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(body)
}
