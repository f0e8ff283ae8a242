package caddymodule

import (
	"encoding/json"
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/caddyconfig/httpcaddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

func init() {
	httpcaddyfile.RegisterGlobalOption("etcd", parseCluster)
	registerHandler("etcd_proxy", 0, func() handlerSyntax { return new(Proxy) })
	registerHandler("etcd_discovery", 0, func() handlerSyntax { return new(Discovery) })
	registerHandler("etcd_watch", 1, func() handlerSyntax { return new(Watch) })
}

type handlerSyntax interface {
	caddyhttp.MiddlewareHandler
	caddyfile.Unmarshaler
}

// directives are the names of the plugin's handlers in a Caddyfile.
var directives []string

// registerHandler registers a directive that may have a matcher before its own arguments, of which
// it takes so many. So etcd_watch's lone argument is its prefix, though it looks like a path matcher.
// The directive is ordered after authentication and encoding, and before the handlers that answer
// every request.
func registerHandler(name string, ownArgs int, fresh func() handlerSyntax) {
	directives = append(directives, name)
	httpcaddyfile.RegisterDirective(name, func(h httpcaddyfile.Helper) (_ []httpcaddyfile.ConfigValue, err error) {
		if err := checkNamedRoutes(h); err != nil {
			return nil, err
		}
		h.Next()
		var matchers caddy.ModuleMap
		if h.CountRemainingArgs() > ownArgs {
			if matchers, err = h.ExtractMatcherSet(); err != nil {
				return nil, err
			}
		}
		h.Reset()
		handler := fresh()
		if err := handler.UnmarshalCaddyfile(h.Dispenser); err != nil {
			return nil, err
		}
		return h.NewRoute(matchers, handler), nil
	})
	httpcaddyfile.RegisterDirectiveOrder(name, httpcaddyfile.Before, "respond")
}

// parseCluster adds one "etcd [<name>] { ... }" to those before it.
func parseCluster(d *caddyfile.Dispenser, earlier any) (any, error) {
	app := App{Clusters: map[string]*Cluster{}}
	if before, ok := earlier.(httpcaddyfile.App); ok {
		if err := json.Unmarshal(before.Value, &app); err != nil {
			return nil, err
		}
	}
	d.Next()
	name := defaultCluster
	if d.NextArg() {
		name = d.Val()
	}
	start := fmt.Sprintf("%s:%d", d.File(), d.Line())
	if app.Clusters[name] != nil {
		return nil, fmt.Errorf("etcd %q is configured twice, at %s", name, start)
	}
	c := new(Cluster)
	if err := c.syntax().parseBlock(d); err != nil {
		return nil, fmt.Errorf("etcd %q: %w", name, err)
	}
	if err := c.check(name); err != nil {
		return nil, fmt.Errorf("etcd %q: %w, at %s", name, err, start)
	}
	app.Clusters[name] = c
	value, err := json.Marshal(app)
	return httpcaddyfile.App{Name: "etcd", Value: value}, err
}

func (c *Cluster) syntax() options {
	return options{
		"endpoints":        addresses(&c.Endpoints),
		"srv":              {parse: c.parseSRV},
		"discover":         {parse: c.parseDiscover},
		"standby":          block(&c.Standby, (*Standby).syntax),
		"embedded":         block(&c.Embedded, (*Embedded).syntax),
		"login_reuse":      interval(&c.LoginReuse),
		"member_sync":      interval(&c.MemberSync),
		"username":         text(&c.Username),
		"password":         text(&c.Password),
		"tls":              block(&c.TLS, (*TLS).syntax),
		"mirror_dir":       text(&c.MirrorDir),
		"mirror_prefix":    text(&c.MirrorPrefix),
		"mirror_keep":      flag(&c.MirrorKeep),
		"mirror_check":     interval(&c.MirrorCheck),
		"history":          duration(&c.History),
		"max_history_size": size(&c.MaxHistorySize),
		"max_lag":          duration(&c.MaxLag),
		"leases":           choice(&c.Leases, leasesStrict),
	}
}

func (e *Embedded) syntax() options {
	return options{
		"data_dir":        text(&e.DataDir),
		"client_url":      address(&e.ClientURL),
		"peer_url":        address(&e.PeerURL),
		"client_tls":      block(&e.ClientTLS, (*TLS).syntax),
		"peer_tls":        block(&e.PeerTLS, (*TLS).syntax),
		"auto_compaction": interval(&e.AutoCompaction),
		"quota":           size(&e.Quota),
		"auth_token":      text(&e.AuthToken),
	}
}

func (s *Standby) syntax() options {
	syntax := s.Embedded.syntax()
	syntax["name"], syntax["replace_after"] = text(&s.Name), duration(&s.ReplaceAfter)
	return syntax
}

func (t *TLS) syntax() options {
	return options{"ca": text(&t.CA), "cert": text(&t.Cert), "key": text(&t.Key), "server_name": text(&t.ServerName)}
}

// UnmarshalCaddyfile parses:
//
//	etcd_proxy [<matcher>] {
//		cluster <name>
//		advertise <url...>|members
//		advertise_group <name>
//		namespace <prefix>
//		read_only
//		reads mirror|upstream
//		stale_reads <duration>
//		shed_after <duration>|off
//		progress_interval <duration>
//		max_watches <n>
//		max_watches_per_stream <n>
//		max_streams <n>
//		max_request_size <size>
//		max_in_flight_size <size>
//		identity <name...> {
//			username <name>
//			password <secret>
//			issuer <cert> <key>
//		}
//		limit [<client...>] {
//			calls <n>
//			writes <n>
//			read_rate <size>
//			watches <n>
//		}
//		quota <size>
//		audit [writes|all]
//	}
func (p *Proxy) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	err := options{
		"cluster":                text(&p.Cluster),
		"advertise":              addresses(&p.Advertise),
		"advertise_group":        text(&p.AdvertiseGroup),
		"namespace":              text(&p.Namespace),
		"read_only":              flag(&p.ReadOnly),
		"reads":                  choice(&p.Reads, readsMirror, readsUpstream),
		"stale_reads":            duration(&p.StaleReads),
		"shed_after":             interval(&p.ShedAfter),
		"progress_interval":      duration(&p.ProgressInterval),
		"max_watches":            count(&p.MaxWatches),
		"max_watches_per_stream": count(&p.MaxWatchesPerStream),
		"max_streams":            count(&p.MaxStreams),
		"max_request_size":       size(&p.MaxRequestSize),
		"max_in_flight_size":     size(&p.MaxInFlightSize),
		"identity":               identities(&p.Identity),
		"limit":                  limits(&p.Limit),
		"quota":                  size(&p.Quota),
		"audit":                  auditOption(&p.Audit),
	}.parseBlock(d)
	if err != nil {
		return err
	}
	if err := p.check(); err != nil {
		return d.WrapErr(err)
	}
	return nil
}

// UnmarshalCaddyfile parses:
//
//	etcd {
//		max_connections <n>
//		max_handshakes <n>
//		max_connection_age <duration>
//	}
func (l *Listener) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	d.Next()
	return options{
		"max_connections":    count(&l.MaxConnections),
		"max_handshakes":     count(&l.MaxHandshakes),
		"max_connection_age": duration(&l.MaxConnectionAge),
	}.parseBlock(d)
}
