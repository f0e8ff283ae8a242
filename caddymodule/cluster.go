package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/lease"
)

// Cluster says where an etcd cluster is and how to use it. Every string may
// hold {env.*} and {file.*} placeholders.
type Cluster struct {
	// Endpoints are members' client addresses: host:port, a URL, or a unix
	// socket. One string may hold several, separated by commas.
	Endpoints []string `json:"endpoints,omitempty"`

	// Discover finds the members that are registered under a discovery token.
	Discover *Discover `json:"discover,omitempty"`

	// SRV finds the members in DNS.
	SRV *SRV `json:"srv,omitempty"`

	// Embedded runs a cluster of one member in this process.
	Embedded *Embedded `json:"embedded,omitempty"`

	// MemberSync is how often to read the member list for more endpoints.
	// Default: 30s. "off" keeps to the configured ones.
	MemberSync Interval `json:"member_sync,omitempty"`

	// Username and Password are the proxy's own credential, which needs read
	// access to every key that is mirrored. It is never lent to callers of etcd_proxy.
	Username string `json:"username,omitempty"`
	Password string `json:"password,omitempty"`

	// LoginReuse is how long a client that repeats a login may get the same token, which
	// spares etcd a bcrypt. Default: 30s. "off" has etcd judge each login.
	LoginReuse Interval `json:"login_reuse,omitempty"`

	// TLS secures connections to etcd. With it, endpoints that have no scheme use
	// TLS too.
	TLS *TLS `json:"tls,omitempty"`

	// MirrorDir is where the mirror's scratch file goes. Default: under Caddy's
	// data directory.
	MirrorDir string `json:"mirror_dir,omitempty"`

	// MirrorPrefix is that of the only keys to mirror. A watch on others is refused,
	// and reads of them go to etcd. Default: all keys.
	MirrorPrefix string `json:"mirror_prefix,omitempty"`

	// MirrorKeep leaves the mirror's file at a clean exit, and goes on from it at the
	// next start.
	MirrorKeep bool `json:"mirror_keep,omitempty"`

	// History is how far back watches are served, although etcd has compacted.
	// Default: as far as etcd would.
	History caddy.Duration `json:"history,omitempty"`

	// MaxHistorySize bounds the disk that History takes. Default: 2GiB.
	MaxHistorySize Size `json:"max_history_size,omitempty"`

	// MirrorCheck is how often a slice of the mirror is compared with etcd, or "off".
	// Default: 5m.
	MirrorCheck Interval `json:"mirror_check,omitempty"`

	// MaxLag is how far behind etcd the mirror may be while the proxy is ready.
	// Default: 5s.
	MaxLag caddy.Duration `json:"max_lag,omitempty"`

	// Leases is "strict" for deadlines that survive a change of etcd's leader.
	// It is for leases that are renewed only through strict proxies. Default:
	// etcd's behaviour.
	Leases string `json:"leases,omitempty"`

	// Standby lets this node be a voting member of the cluster.
	Standby *Standby `json:"standby,omitempty"`

	name   string
	log    *zap.Logger
	config cluster.Config
	shared *sharedCluster
	// member describes the member that this config may host. dataDir is empty if
	// there is none, and host is set once the config has started.
	member  member.Config
	dataDir string
	host    *host
	cleaned bool
}

// TLS names PEM files. They are read again for each connection, so rotating
// them needs no reload.
type TLS struct {
	// CA holds the authorities to trust. Default: the system's.
	CA string `json:"ca,omitempty"`
	// Cert and Key are the certificate to present.
	Cert string `json:"cert,omitempty"`
	Key  string `json:"key,omitempty"`
	// ServerName is the name to expect in etcd's certificate. Default: the
	// endpoint's host.
	ServerName string `json:"server_name,omitempty"`
}

const leasesStrict = "strict"

var (
	errNoSource = errors.New("say where the cluster is, with exactly one of endpoints, srv, discover and embedded")
	clusterName = regexp.MustCompile(`^\w[\w.-]{0,63}$`)
)

// check finds the mistakes that show without expanding a placeholder, so that
// the Caddyfile adapter can report them with their line.
func (c *Cluster) check(name string) error {
	sources := 0
	for _, set := range []bool{len(c.Endpoints) > 0, c.SRV != nil, c.Discover != nil, c.Embedded != nil} {
		if set {
			sources++
		}
	}
	switch {
	case !clusterName.MatchString(name):
		return errors.New("a cluster's name is up to 64 letters, digits, dots, dashes and underscores")
	case sources != 1:
		return errNoSource
	case c.Standby != nil && c.Embedded != nil:
		return errors.New("standby goes with endpoints or discover, not with embedded")
	case c.Standby != nil && c.SRV != nil:
		return errors.New("standby goes with endpoints or discover, not with srv")
	case c.Standby != nil && (c.Standby.Name == "" || c.Standby.ClientURL == "" || c.Standby.PeerURL == ""):
		return errors.New("standby needs a name, a client_url and a peer_url")
	case (c.Username == "") != (c.Password == ""):
		return errors.New("username and password go together")
	}
	return errors.Join(c.checkMirror(), c.TLS.check("tls"))
}

func (c *Cluster) provision(name string, ctx caddy.Context) error {
	c.name, c.log = name, ctx.Logger().With(zap.String("cluster", name))
	// These two may be unset, so that one file serves with auth on and off.
	repl := caddy.NewReplacer()
	c.Username, c.Password = repl.ReplaceKnown(c.Username, ""), repl.ReplaceKnown(c.Password, "")
	if err := c.check(name); err != nil {
		return err
	}
	up := upstream.Config{
		Username: c.Username, Password: c.Password,
		MemberSync: max(0, cmp.Or(time.Duration(c.MemberSync), upstream.DefaultMemberSync)),
	}
	err := errors.Join(expandAll("endpoints", c.Endpoints), expand("mirror_dir", &c.MirrorDir), expandChoice("leases", &c.Leases, leasesStrict))
	if err == nil {
		up.TLS, err = c.TLS.files("tls")
	}
	if err == nil {
		up.Endpoints, err = upstream.ParseEndpoints(c.Endpoints, c.TLS != nil)
	}
	if err == nil && len(c.Endpoints) > 0 && len(up.Endpoints) == 0 {
		err = errors.New("endpoints: the list is empty")
	}
	if err != nil {
		return err
	}
	home := filepath.Join(caddy.AppDataDir(), "etcd", name)
	c.config = cluster.Config{Upstream: up, StrictLeases: c.Leases == leasesStrict}
	if c.config.Mirror, err = c.mirrorSettings(home); err != nil {
		return err
	}
	c.config.PeerTLS, c.config.Storage = up.TLS, ctx.Storage()
	if c.Discover != nil {
		if c.config.Discovery, err = c.Discover.client(up.TLS, c.TLS != nil); err != nil {
			return fmt.Errorf("discover: %w", err)
		}
	}
	if c.SRV != nil {
		if c.config.SRV, err = c.SRV.records(c.TLS); err != nil {
			return fmt.Errorf("srv: %w", err)
		}
	}
	if err := c.provisionMember(home); err != nil {
		return err
	}
	c.shared = shareCluster(name, c.log)
	return nil
}

func (t *TLS) files(option string) (upstream.TLS, error) {
	if t == nil {
		return upstream.TLS{}, nil
	}
	files := upstream.TLS{CA: t.CA, Cert: t.Cert, Key: t.Key, ServerName: t.ServerName}
	err := errors.Join(
		t.check(option),
		expand(option+" ca", &files.CA), expand(option+" cert", &files.Cert),
		expand(option+" key", &files.Key), expand(option+" server_name", &files.ServerName),
	)
	return files, err
}

func (t *TLS) check(option string) error {
	if t != nil && (t.Cert == "") != (t.Key == "") {
		return fmt.Errorf("%s: cert and key go together", option)
	}
	return nil
}

// start does all that can fail before the config is offered.
func (c *Cluster) start() error {
	if _, err := c.config.Upstream.TLS.Load(); err != nil {
		return err
	}
	if c.dataDir != "" {
		if err := c.startHost(); err != nil {
			return err
		}
	}
	c.shared.offer(c)
	return nil
}

func (c *Cluster) cleanup() error {
	if c.cleaned {
		return nil
	}
	c.cleaned = true
	var errs []error
	if c.shared != nil {
		c.shared.withdraw(c)
		_, err := clusters.Delete(c.name)
		errs = append(errs, err)
	}
	if c.host != nil {
		_, err := hosts.Delete(c.dataDir)
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

const (
	defaultMirrorCheck = 5 * time.Minute
	minMirrorCheck     = 100 * time.Millisecond
	// defaultMaxHistorySize is the size to which etcd holds its own database by default.
	defaultMaxHistorySize = 2 << 30
)

// checkMirror is check for the options of the mirror.
func (c *Cluster) checkMirror() error {
	switch {
	case c.MirrorCheck > 0 && time.Duration(c.MirrorCheck) < minMirrorCheck:
		return fmt.Errorf("mirror_check must be at least %s", minMirrorCheck)
	case c.MaxHistorySize != 0 && c.History == 0:
		return errors.New("max_history_size needs history")
	}
	return notNegative(map[string]int64{"max_lag": int64(c.MaxLag), "history": int64(c.History), "max_history_size": int64(c.MaxHistorySize)})
}

// mirrorSettings is for a cluster whose other options are expanded, and whose files go under home.
func (c *Cluster) mirrorSettings(home string) (mirror.Settings, error) {
	err := expand("mirror_prefix", &c.MirrorPrefix)
	if err == nil && c.Leases == leasesStrict {
		err = c.mirrors("leases strict", lease.OwnerPrefix)
	}
	if err == nil && c.Standby != nil && c.MirrorPrefix != "" {
		err = errors.New("standby does not go with mirror_prefix: a member holds every key, and its promotion needs keys under /_etcd/")
	}
	return mirror.Settings{
		Prefix: c.MirrorPrefix, Keep: c.MirrorKeep, Name: c.name,
		Dir: cmp.Or(c.MirrorDir, filepath.Join(home, "mirror")), MaxLag: time.Duration(c.MaxLag),
		History: time.Duration(c.History), HistorySize: int64(cmp.Or(c.MaxHistorySize, defaultMaxHistorySize)),
		Check: max(0, cmp.Or(time.Duration(c.MirrorCheck), defaultMirrorCheck)),
	}, err
}

// mirrors returns nil if the mirror is to have the keys under a prefix, which a feature needs.
func (c *Cluster) mirrors(feature, prefix string) error {
	if strings.HasPrefix(prefix, c.MirrorPrefix) {
		return nil
	}
	return fmt.Errorf("%s needs the keys under %q, which are not all within the mirror_prefix %q of etcd %q; widen that, or give it a cluster block of its own",
		feature, prefix, c.MirrorPrefix, c.name)
}
