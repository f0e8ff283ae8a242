package caddymodule

import (
	"context"
	"errors"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp/reverseproxy"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/backends"
)

func init() {
	caddy.RegisterModule(Registry{})
}

// Registry gives reverse_proxy the backends that are registered in etcd. Each
// key under the prefix is one, and its value is host:port, a URL, or the JSON of
// etcd's naming/endpoints package, Kratos, go-micro, Kitex or SkyDNS. One that asks
// for TLS is skipped unless the transport has that. While etcd is away, the last
// known set serves.
type Registry struct {
	// Prefix is required, and is taken to end with a slash. It may hold request
	// placeholders, each of which must come out as part of one path segment.
	Prefix string `json:"prefix,omitempty"`
	// Cluster names a cluster of the etcd app. Default: "default".
	Cluster string `json:"cluster,omitempty"`

	key registryKey
	set *backends.Set
	// proxy is the reverse_proxy that this is part of, if it is.
	proxy *reverseproxy.Handler
}

// registries holds a *sharedRegistry by its registryKey.
var registries = caddy.NewUsagePool()

type registryKey struct {
	cluster *sharedCluster
	// root is the prefix up to its first placeholder. All of it is followed, so a
	// request only ever looks up, and cannot make the proxy keep anything.
	root string
}

type sharedRegistry struct {
	task
	set *backends.Set
}

// CaddyModule returns the Caddy module information.
func (Registry) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "http.reverse_proxy.upstreams.etcd_registry", New: func() caddy.Module { return new(Registry) }}
}

// UnmarshalCaddyfile parses:
//
//	dynamic etcd_registry <prefix> {
//		cluster <name>
//	}
func (u *Registry) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	return options{"cluster": text(&u.Cluster)}.parseWithPrefix(d, &u.Prefix)
}

// Provision joins or starts the following of the prefix.
func (u *Registry) Provision(ctx caddy.Context) error {
	if err := expand("prefix", &u.Prefix); err != nil {
		return err
	}
	root, _, _ := strings.Cut(u.Prefix, "{")
	if root == "" {
		return errors.New("the prefix must start with fixed text, such as /services/")
	}
	if !strings.HasSuffix(u.Prefix, "/") {
		u.Prefix += "/"
	}
	u.key.root, _, _ = strings.Cut(u.Prefix, "{")
	cluster, err := clusterMirroring(ctx, u.Cluster, "etcd_registry", u.key.root)
	if err != nil {
		return err
	}
	u.key.cluster = cluster
	for _, ancestor := range ctx.Modules() {
		proxy, ok := ancestor.(*reverseproxy.Handler)
		if ok {
			u.proxy = proxy
		}
	}
	value, _, _ := registries.LoadOrNew(u.key, func() (caddy.Destructor, error) {
		set, root := backends.NewSet(cluster.log.Named("registry")), u.key.root
		shared := &sharedRegistry{set: set}
		shared.start(cluster, func(ctx context.Context) { set.Follow(ctx, cluster.Watches, root) })
		return shared, nil
	})
	u.set = value.(*sharedRegistry).set
	return nil
}

// Cleanup stops the following, unless a newer config has joined it.
func (u *Registry) Cleanup() (err error) {
	if u.set != nil {
		_, err = registries.Delete(u.key)
	}
	return err
}

// encrypts reports whether the transport uses TLS for an address.
func (u *Registry) encrypts(hostPort string) bool {
	if u.proxy == nil {
		return false
	}
	switch transport := u.proxy.Transport.(type) {
	case *reverseproxy.HTTPTransport:
		_, port, _ := net.SplitHostPort(hostPort)
		return transport.TLSEnabled() && !slices.Contains(transport.TLS.ExceptPorts, port)
	case reverseproxy.TLSTransport:
		return transport.TLSEnabled()
	}
	return false
}

var errNotASegment = errors.New("not part of one path segment")

// GetUpstreams returns new structs, as reverse_proxy fills them in.
func (u *Registry) GetUpstreams(r *http.Request) (upstreams []*reverseproxy.Upstream, err error) {
	prefix := u.Prefix
	if prefix != u.key.root {
		repl := r.Context().Value(caddy.ReplacerCtxKey).(*caddy.Replacer)
		prefix, err = repl.ReplaceFunc(prefix, func(_ string, value any) (any, error) {
			// Nothing would select every service, and a slash a part of another's keys.
			if text := caddy.ToString(value); text == "" || strings.Contains(text, "/") {
				return nil, errNotASegment
			}
			return value, nil
		})
		if err != nil {
			return nil, nil //nolint:nilerr // No service has that name, which is not worth a log line.
		}
	}
	err = u.set.Each(r.Context(), prefix, u.encrypts, func(address string) {
		upstreams = append(upstreams, &reverseproxy.Upstream{Dial: address})
	})
	return upstreams, err
}

var (
	_ caddy.Provisioner           = (*Registry)(nil)
	_ caddy.CleanerUpper          = (*Registry)(nil)
	_ reverseproxy.UpstreamSource = (*Registry)(nil)
	_ caddyfile.Unmarshaler       = (*Registry)(nil)
)
