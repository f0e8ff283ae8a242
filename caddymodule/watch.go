package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/site"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/web/httpwatch"
)

const (
	defaultHeartbeat       = 15 * time.Second
	defaultMaxResponseSize = 16 << 20
	defaultMaxHTTPWatches  = 100_000
)

func init() {
	caddy.RegisterModule(Watch{})
}

// Watch offers the keys under a prefix over plain HTTP, as server-sent events or
// by long polling. It reads with the proxy's own credential, so whoever reaches
// it can read the prefix. A request that is not a GET goes to the next handler.
type Watch struct {
	// Prefix is what every key starts with. It is required.
	Prefix string `json:"prefix,omitempty"`
	// Cluster names a cluster of the etcd app. Default: "default".
	Cluster string `json:"cluster,omitempty"`

	// Heartbeat is the longest that an event stream is silent. Default: 15s.
	Heartbeat caddy.Duration `json:"heartbeat,omitempty"`
	// MaxResponseSize bounds the keys and values in a snapshot, and in the
	// changes of one long poll. Default: 16MiB.
	MaxResponseSize Size `json:"max_response_size,omitempty"`
	// MaxStreams bounds the requests in progress. Default: 100,000.
	MaxStreams int64 `json:"max_streams,omitempty"`

	site    *site.Site
	handler *httpwatch.Handler
}

// CaddyModule returns the Caddy module information.
func (Watch) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.etcd_watch", New: func() caddy.Module { return new(Watch) }}
}

// UnmarshalCaddyfile parses:
//
//	etcd_watch [<matcher>] <prefix> {
//		cluster <name>
//		heartbeat <duration>
//		max_response_size <size>
//		max_streams <n>
//	}
func (h *Watch) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	return options{
		"cluster":           text(&h.Cluster),
		"heartbeat":         duration(&h.Heartbeat),
		"max_response_size": size(&h.MaxResponseSize),
		"max_streams":       count(&h.MaxStreams),
	}.parseWithPrefix(d, &h.Prefix)
}

// Provision sets the handler up.
func (h *Watch) Provision(ctx caddy.Context) error {
	err := errors.Join(expand("prefix", &h.Prefix), notNegative(map[string]int64{
		"max_response_size": int64(h.MaxResponseSize), "max_streams": h.MaxStreams,
	}))
	switch {
	case err != nil:
		return err
	case h.Prefix == "":
		return errNoPrefix
	case strings.Contains(h.Prefix, "{http."):
		return errors.New("the prefix cannot hold a request's placeholder; clients narrow it with ?prefix=")
	case h.Heartbeat != 0 && time.Duration(h.Heartbeat) < minProgressInterval:
		return fmt.Errorf("heartbeat must be at least %s", minProgressInterval)
	}
	cluster, err := clusterMirroring(ctx, h.Cluster, "etcd_watch", h.Prefix)
	if err != nil {
		return err
	}
	if h.site, err = site.New(ctx, fmt.Sprintf("etcd_watch %q %q", cluster.name, h.Prefix)); err != nil {
		return err
	}
	h.handler = &httpwatch.Handler{
		Watches: cluster.Watches, Fault: cluster.Fault, Prefix: h.Prefix,
		Heartbeat:   cmp.Or(time.Duration(h.Heartbeat), defaultHeartbeat),
		MaxResponse: int(cmp.Or(h.MaxResponseSize, defaultMaxResponseSize)),
		MaxStreams:  cmp.Or(h.MaxStreams, defaultMaxHTTPWatches),
	}
	h.site.OnStart(func() { h.handler.Streams = &h.site.Usage().Streams })
	return nil
}

// Cleanup ends the streams that no newer handler has taken over.
func (h *Watch) Cleanup() error { return h.site.Close() }

func (h *Watch) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	if r.Method != http.MethodGet {
		return next.ServeHTTP(w, r)
	}
	if refusal := h.site.Refusal(r); refusal != nil {
		return refusal.ServeHTTP(w, r)
	}
	if site.RefuseOtherSites(w, r) {
		return nil
	}
	r, done := h.site.Admit(r, true)
	defer done()
	h.handler.ServeHTTP(w, r)
	return nil
}

var (
	_ caddy.Provisioner           = (*Watch)(nil)
	_ caddy.CleanerUpper          = (*Watch)(nil)
	_ caddyhttp.MiddlewareHandler = (*Watch)(nil)
	_ caddyfile.Unmarshaler       = (*Watch)(nil)
)
