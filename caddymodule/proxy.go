package caddymodule

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/pipeline"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/group"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/identity"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/site"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/web/health"
	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

const (
	readsMirror      = "mirror"
	readsUpstream    = "upstream"
	advertiseMembers = "members"

	defaultLoginReuse          = 30 * time.Second
	defaultShedAfter           = 15 * time.Second
	defaultProgressInterval    = 10 * time.Second
	minProgressInterval        = 100 * time.Millisecond
	defaultMaxWatches          = 20_000_000
	defaultMaxWatchesPerStream = 2_000_000
	defaultMaxStreams          = 1_000_000
	defaultMaxRequestSize      = 16 << 20
	defaultMaxInFlightSize     = 1 << 30
	largestRequestSize         = 1 << 30
)

func init() {
	caddy.RegisterModule(Proxy{})
}

// Proxy serves the etcd v3 API over gRPC and JSON, with /version, /health,
// /readyz and /livez. Watches are served from the mirror, and other calls go to
// etcd as their caller. Any other request goes to the next handler, and gets 404
// if none takes it.
type Proxy struct {
	// Cluster names a cluster of the etcd app. Default: "default".
	Cluster string `json:"cluster,omitempty"`

	// Advertise is the client URLs that MemberList reports, or ["members"] for
	// etcd's own. Default: the address that the client used.
	Advertise []string `json:"advertise,omitempty"`

	// AdvertiseGroup names a group of proxies, whose living ones list each other's
	// Advertise URLs too. The proxy's user must be able to write under /_etcd/proxies/.
	AdvertiseGroup string `json:"advertise_group,omitempty"`

	// Namespace is a prefix that is put before every key, and that clients never
	// see. Calls that cannot be confined to it are refused.
	Namespace string `json:"namespace,omitempty"`

	// ReadOnly refuses every call that could change the cluster.
	ReadOnly bool `json:"read_only,omitempty"`

	// Reads says who answers Range: "upstream" (the default) or "mirror".
	Reads string `json:"reads,omitempty"`

	// StaleReads is how long after etcd is lost the mirror still answers serializable reads.
	// It needs Reads to be "mirror". Default: not at all.
	StaleReads caddy.Duration `json:"stale_reads,omitempty"`

	// ShedAfter is how long no member may answer before watch streams are ended, so that their
	// clients try another proxy. Leases in danger go sooner. Default: 15s. "off" ends no stream.
	ShedAfter Interval `json:"shed_after,omitempty"`

	// ProgressInterval is between notifications to a quiet progress_notify
	// watch. Default: 10s.
	ProgressInterval caddy.Duration `json:"progress_interval,omitempty"`

	// MaxWatches bounds the handler's watches. A watch counts once more for each
	// KiB in its key and range end. Default: 20,000,000.
	MaxWatches int64 `json:"max_watches,omitempty"`

	// MaxWatchesPerStream bounds one stream's watches. Default: 2,000,000.
	MaxWatchesPerStream int64 `json:"max_watches_per_stream,omitempty"`

	// MaxStreams bounds the handler's watch and keep-alive streams.
	// Default: 1,000,000.
	MaxStreams int64 `json:"max_streams,omitempty"`

	// MaxRequestSize bounds one message. etcd applies its own limit too.
	// Default: 16MiB.
	MaxRequestSize Size `json:"max_request_size,omitempty"`

	// MaxInFlightSize bounds the requests and replies over 64KiB that the handler
	// holds at once, apart from watch events. Default: 1GiB.
	MaxInFlightSize Size `json:"max_in_flight_size,omitempty"`

	// Identity says as which etcd users callers act that are known by a client certificate.
	// Default: none, so such callers are anonymous.
	Identity []*Identity `json:"identity,omitempty"`

	// Limit says what each client may use. Default: no limits.
	Limit []*Limit `json:"limit,omitempty"`

	// Quota bounds the live keys and values in Namespace. Past it, a write that would add
	// gets etcd's "database space exceeded". Default: none.
	Quota Size `json:"quota,omitempty"`

	// Audit has calls logged on the logger etcd.audit: "writes" or "all". Default: none.
	Audit string `json:"audit,omitempty"`

	rules    *identity.Rules
	site     *site.Site
	group    *sharedGroup
	calls    *pipeline.Pipeline
	shedding task
}

// CaddyModule returns the Caddy module information.
func (Proxy) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.handlers.etcd_proxy", New: func() caddy.Module { return new(Proxy) }}
}

func (p *Proxy) check() error {
	switch {
	case p.ProgressInterval != 0 && time.Duration(p.ProgressInterval) < minProgressInterval:
		return fmt.Errorf("progress_interval must be at least %s", minProgressInterval)
	case p.MaxRequestSize > largestRequestSize:
		return errors.New("max_request_size must be at most 1GiB")
	case len(p.Advertise) > 1 && slices.Contains(p.Advertise, advertiseMembers):
		return errors.New("advertise takes either URLs or the word members")
	case p.AdvertiseGroup != "" && (len(p.Advertise) == 0 || slices.Contains(p.Advertise, advertiseMembers)):
		return errors.New("advertise_group needs advertise, with the URL at which clients reach this proxy")
	case p.StaleReads > 0 && p.Reads != readsMirror && !hasPlaceholder(p.Reads):
		return errors.New(`stale_reads needs "reads mirror"`)
	case p.Quota > 0 && p.Namespace == "":
		return errors.New("quota needs a namespace; for the whole keyspace, use etcd's --quota-backend-bytes")
	}
	return notNegative(map[string]int64{
		"max_watches": p.MaxWatches, "max_watches_per_stream": p.MaxWatchesPerStream,
		"max_streams": p.MaxStreams, "max_request_size": int64(p.MaxRequestSize),
		"max_in_flight_size": int64(p.MaxInFlightSize), "quota": int64(p.Quota), "stale_reads": int64(p.StaleReads),
	})
}

// checkKeys refuses the options that need keys which the mirror will not have.
func (p *Proxy) checkKeys(c *Cluster) (err error) {
	if p.AdvertiseGroup != "" {
		err = c.mirrors("advertise_group", group.Prefix)
	}
	if p.Quota > 0 {
		err = errors.Join(err, c.mirrors("quota", p.Namespace))
	} else if !strings.HasPrefix(c.MirrorPrefix, p.Namespace) {
		// A namespace around the prefix still has some keys that can be watched.
		err = errors.Join(err, c.mirrors("namespace", p.Namespace))
	}
	return err
}

// Provision sets the handler up.
func (p *Proxy) Provision(ctx caddy.Context) error {
	err := errors.Join(
		expand("namespace", &p.Namespace), expandChoice("reads", &p.Reads, readsMirror, readsUpstream),
		expandAll("advertise", p.Advertise), expand("advertise_group", &p.AdvertiseGroup),
		expandChoice("audit", &p.Audit, auditWrites, auditAll), p.check(),
	)
	if err != nil {
		return err
	}
	config, err := configOf(ctx, p.Cluster)
	if err == nil {
		err = p.checkKeys(config)
	}
	if err != nil {
		return err
	}
	cluster := config.shared
	if p.rules, err = identityRules(p.Identity); err != nil {
		return fmt.Errorf("identity: %w", err)
	}
	if p.site, err = site.New(ctx, fmt.Sprintf("etcd_proxy %q %q %t", cluster.name, p.Namespace, p.ReadOnly), p.rules.Variants()...); err != nil {
		return err
	}
	if len(p.Identity) > 0 && p.site.TrustsPublicAuthorities() {
		return errors.New("identity: a client_auth on this listener has no trust_pool, so any public authority could name a user; give it one")
	}
	limits, err := limitRules(p.Limit)
	if err == nil {
		err = p.site.Limit(limits)
	}
	if err != nil {
		return fmt.Errorf("limit: %w", err)
	}
	if err := p.site.RequireHTTP2(); err != nil {
		return err
	}
	p.site.AllowManyStreams()
	p.site.RedactTokens()
	if p.StaleReads > 0 {
		p.site.OnStart(cluster.Auth.Track)
	}

	advertise, err := p.advertised(cluster)
	if err != nil {
		return err
	}
	log := ctx.Logger()
	p.site.OnStart(func() { p.calls = pipeline.New(cluster.Cluster, &cluster.calls, p.options(config, advertise, log)) })
	if patience := cmp.Or(time.Duration(p.ShedAfter), defaultShedAfter); patience > 0 {
		shed := func(ctx context.Context) { p.site.Usage().Moving.Shed(ctx, patience, cluster.Upstream.LostFor) }
		p.site.OnStart(func() { p.shedding.start(cluster, shed) })
	}
	return nil
}

// options fills in the defaults.
func (p *Proxy) options(config *Cluster, advertise func() []string, log *zap.Logger) pipeline.Options {
	opts := pipeline.Options{
		Namespace:   keyspace.Namespace(p.Namespace),
		ReadOnly:    p.ReadOnly,
		Limited:     len(p.Limit) > 0,
		LimitsUsers: slices.ContainsFunc(p.Limit, (*Limit).reachesUsers),
		Quota:       int64(p.Quota),
		AuditAll:    p.Audit == auditAll,
		LoginReuse:  max(0, cmp.Or(time.Duration(config.LoginReuse), defaultLoginReuse)),
		MirrorReads: p.Reads == readsMirror,
		StaleReads:  time.Duration(p.StaleReads),
		Advertise:   advertise,
		Watches: watchproxy.WatchOptions{
			ProgressInterval: cmp.Or(time.Duration(p.ProgressInterval), defaultProgressInterval),
			Limits: watchproxy.Limits{
				Watches:          cmp.Or(p.MaxWatches, defaultMaxWatches),
				Used:             &p.site.Usage().Watches,
				WatchesPerStream: cmp.Or(p.MaxWatchesPerStream, defaultMaxWatchesPerStream),
			},
		},
		MaxRequestSize: int(cmp.Or(p.MaxRequestSize, defaultMaxRequestSize)),
		MaxInFlight:    int64(cmp.Or(p.MaxInFlightSize, defaultMaxInFlightSize)),
		MaxStreams:     cmp.Or(p.MaxStreams, defaultMaxStreams),
		Streams:        &p.site.Usage().Streams,
		Moving:         &p.site.Usage().Moving,
		Origin:         p.site.OriginOf,
		Named:          publishClient,
		Finished:       countRPCs(config.name),
		Draining:       site.Draining,
		Log:            log,
	}
	if p.Audit != "" {
		opts.AuditLog = config.shared.log.Named("audit")
	}
	return opts
}

// clientPlaceholder is the client's name, for Caddy's logs.
const clientPlaceholder = "http.etcd.client"

func publishClient(r *http.Request, name account.Name) {
	r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer).Set(clientPlaceholder, string(name))
}

// advertised returns a function that gives the URLs for MemberList, or nil for etcd's own.
func (p *Proxy) advertised(cluster *sharedCluster) (func() []string, error) {
	if slices.Contains(p.Advertise, advertiseMembers) {
		return nil, nil
	}
	own, err := upstream.ParseEndpoints(p.Advertise, p.site.Secure())
	if err == nil && len(own) == 0 && p.AdvertiseGroup != "" {
		err = errors.New("the list is empty")
	}
	if err != nil {
		return nil, fmt.Errorf("advertise: %w", err)
	}
	if p.AdvertiseGroup == "" {
		return func() []string { return upstream.URLs(own) }, nil
	}
	if p.group, err = shareGroup(cluster, p.AdvertiseGroup, own); err != nil {
		return nil, err
	}
	p.site.OnStart(p.group.start)
	return p.group.URLs, nil
}

// Cleanup ends the streams that no newer handler has taken over.
func (p *Proxy) Cleanup() error {
	shared := p.group
	p.group = nil // Caddy may clean up twice.
	return errors.Join(p.shedding.Destruct(), p.site.Close(), shared.release())
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request, next caddyhttp.Handler) error {
	shape, ours := pipeline.Classify(r)
	if !ours {
		err := next.ServeHTTP(w, r)
		if err == nil && site.TakeUnhandled(r) {
			pipeline.NotFound(w, r)
		}
		return err
	}
	if refusal := p.site.Refusal(r); refusal != nil {
		return refusal.ServeHTTP(w, r)
	}
	if !health.IsPage(r) && site.RefuseOtherSites(w, r) {
		return nil
	}
	site.CloseIfLeaving(w, r)
	r, variant := p.rules.Apply(r)
	if pipeline.Detaches(r) {
		if d, ok := p.site.Detach(r, variant); ok {
			p.calls.ServeDetached(w, r, d)
			return nil
		}
	}
	r, done := p.site.AdmitVariant(r, variant, shape != call.Unary)
	defer done()
	if shape == call.Duplex {
		w = site.LiftTimeouts(w, r)
	}
	p.calls.ServeHTTP(w, r)
	return nil
}

var (
	_ caddy.Provisioner           = (*Proxy)(nil)
	_ caddy.CleanerUpper          = (*Proxy)(nil)
	_ caddyhttp.MiddlewareHandler = (*Proxy)(nil)
	_ caddyfile.Unmarshaler       = (*Proxy)(nil)
)
