package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/site"
	"github.com/caddyetcd/caddy-etcd/discovery"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

const (
	defaultTokenTTL             = 24 * time.Hour
	defaultMaxSize              = 15
	largestSize                 = 255
	defaultMaxTokens            = 100_000
	defaultMaxTokensPerMinute   = 300
	defaultMaxRequestsPerMinute = 6000
)

func init() {
	caddy.RegisterModule(Discovery{})
}

// Discovery is a service through which the members of a new etcd cluster find
// each other: /new mints a token, and etcd's v3 and v2 discovery protocols work
// with it. Callers are anonymous, and can reach only a token's own keys.
type Discovery struct {
	// Cluster names the cluster that stores the tokens. Default: "default".
	Cluster string `json:"cluster,omitempty"`

	// TokenTTL is how long a token lasts. Default: 24h.
	TokenTTL caddy.Duration `json:"token_ttl,omitempty"`
	// MaxSize is the largest cluster that a token can be for. Default: 15.
	MaxSize int64 `json:"max_size,omitempty"`
	// MaxTokens bounds the tokens that are alive at once. Default: 100,000.
	MaxTokens int64 `json:"max_tokens,omitempty"`

	// MaxTokensPerMinute bounds what one client address mints. Default: 300.
	MaxTokensPerMinute int64 `json:"max_tokens_per_minute,omitempty"`
	// MaxRequestsPerMinute bounds all its requests. Default: 6,000.
	MaxRequestsPerMinute int64 `json:"max_requests_per_minute,omitempty"`

	// PublicURL is where clients reach the service's routes. Default: the
	// address that the client used.
	PublicURL string `json:"public_url,omitempty"`

	site    *site.Site
	service *discovery.Service
	sweeper task
}

// CaddyModule returns the Caddy module information.
func (Discovery) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.etcd_discovery", New: func() caddy.Module { return new(Discovery) }}
}

// UnmarshalCaddyfile parses:
//
//	etcd_discovery [<matcher>] {
//		cluster <name>
//		token_ttl <duration>
//		max_size <n>
//		max_tokens <n>
//		max_tokens_per_minute <n>
//		max_requests_per_minute <n>
//		public_url <url>
//	}
func (h *Discovery) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	return options{
		"cluster":                 text(&h.Cluster),
		"token_ttl":               duration(&h.TokenTTL),
		"max_size":                count(&h.MaxSize),
		"max_tokens":              count(&h.MaxTokens),
		"max_tokens_per_minute":   count(&h.MaxTokensPerMinute),
		"max_requests_per_minute": count(&h.MaxRequestsPerMinute),
		"public_url":              value(func(s string) error { h.PublicURL = s; return checkPublicURL(s) }),
	}.parseBlock(d)
}

func checkPublicURL(s string) error {
	u, err := url.Parse(s)
	if s != "" && !hasPlaceholder(s) && (err != nil || webPorts[u.Scheme] == "" || u.Host == "" || u.User != nil || u.RawQuery+u.Fragment != "") {
		return errors.New("it must be a URL such as https://discovery.example.com")
	}
	return nil
}

// Provision sets the handler up.
func (h *Discovery) Provision(ctx caddy.Context) error {
	err := errors.Join(expand("public_url", &h.PublicURL), notNegative(map[string]int64{
		"token_ttl": int64(h.TokenTTL), "max_size": h.MaxSize, "max_tokens": h.MaxTokens,
		"max_tokens_per_minute": h.MaxTokensPerMinute, "max_requests_per_minute": h.MaxRequestsPerMinute,
	}))
	if err != nil {
		return err
	}
	if err := checkPublicURL(h.PublicURL); err != nil {
		return fmt.Errorf("public_url: %w", err)
	}
	if h.MaxSize > largestSize {
		return fmt.Errorf("max_size must be at most %d", largestSize)
	}
	cluster, err := clusterMirroring(ctx, h.Cluster, "etcd_discovery", discovery.KeyPrefix)
	if err != nil {
		return err
	}
	if h.site, err = site.New(ctx, fmt.Sprintf("etcd_discovery %q", cluster.name)); err != nil {
		return err
	}
	if err := h.site.RequireHTTP2(); err != nil {
		return err
	}
	h.service = discovery.New(cluster.Upstream, cluster.Mirror, cluster.Watches, discovery.Options{
		TokenTTL:             cmp.Or(time.Duration(h.TokenTTL), defaultTokenTTL),
		MaxSize:              int(cmp.Or(h.MaxSize, defaultMaxSize)),
		MaxTokens:            cmp.Or(h.MaxTokens, defaultMaxTokens),
		MaxTokensPerMinute:   int(cmp.Or(h.MaxTokensPerMinute, defaultMaxTokensPerMinute)),
		MaxRequestsPerMinute: int(cmp.Or(h.MaxRequestsPerMinute, defaultMaxRequestsPerMinute)),
		Finished:             countDiscoveries(cluster.name),
	}, cluster.log.Named("discovery"))
	h.site.OnStart(func() { h.sweeper.start(cluster, h.service.Sweep) })
	h.site.RedactURLs(shortenTokens)
	return nil
}

// tokenInURL also finds a token that was mistyped, since most of it may be right.
var tokenInURL = regexp.MustCompile(`(/[0-9a-fA-F]{6})[0-9a-fA-F]{10,}`)

// shortenTokens leaves a token's first six digits, by which the service's own log knows it.
func shortenTokens(text string) string { return tokenInURL.ReplaceAllString(text, "$1…") }

// Cleanup ends the waits that no newer handler has taken over.
func (h *Discovery) Cleanup() error { return errors.Join(h.sweeper.Destruct(), h.site.Close()) }

func (h *Discovery) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	ours, waits := discovery.Claims(r)
	if !ours {
		// Caddy answers 200 to what nothing handles, which no client should take
		// for a token's reply.
		err := next.ServeHTTP(w, r)
		if err == nil && site.TakeUnhandled(r) {
			http.Error(w, "not found; get a token from /new?size=3", http.StatusNotFound)
		}
		return err
	}
	if refusal := h.site.Refusal(r); refusal != nil {
		return refusal.ServeHTTP(w, r)
	}
	if site.RefuseOtherSites(w, r) {
		return nil
	}
	if waits && rpc.IsGRPC(r) {
		site.LiftReadTimeout(r)
	}
	// Clients of a unix socket have no address, and share the zero one.
	addr, _ := netip.ParseAddr(site.ClientIP(r))
	r, done := h.site.Admit(r, waits)
	defer done()
	h.service.Serve(w, r, addr, h.base(r))
	return nil
}

// base includes the prefix that handle_path or a rewrite has taken off.
func (h *Discovery) base(r *http.Request) string {
	if h.PublicURL != "" {
		return strings.TrimRight(h.PublicURL, "/")
	}
	base := url.URL{Scheme: "http", Host: r.Host}
	if r.TLS != nil {
		base.Scheme = "https"
	}
	if prefix, ok := strings.CutSuffix(site.OriginalPath(r), r.URL.Path); ok {
		base.Path = strings.TrimRight(prefix, "/")
	}
	return base.String()
}

var (
	_ caddy.Provisioner           = (*Discovery)(nil)
	_ caddy.CleanerUpper          = (*Discovery)(nil)
	_ caddyhttp.MiddlewareHandler = (*Discovery)(nil)
	_ caddyfile.Unmarshaler       = (*Discovery)(nil)
)
