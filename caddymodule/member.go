package caddymodule

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"path/filepath"
	"regexp"
	"time"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member/tokens"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/standby"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/site"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// Embedded is an etcd member inside Caddy. A reload does not restart it, and is refused
// if it changes what a running member cannot: its name, URLs, TLS, quota or tokens.
type Embedded struct {
	// DataDir holds its data. Default: under Caddy's data directory.
	DataDir string `json:"data_dir,omitempty"`
	// ClientURL lets clients reach it without the proxy. Default: none.
	ClientURL string `json:"client_url,omitempty"`
	// PeerURL lets other members join it. Default: none.
	PeerURL string `json:"peer_url,omitempty"`

	// ClientTLS and PeerTLS are the certificates for those URLs. With a CA,
	// whoever connects must present a certificate too.
	ClientTLS *TLS `json:"client_tls,omitempty"`
	PeerTLS   *TLS `json:"peer_tls,omitempty"`

	// AutoCompaction is how much history the member keeps. "off" leaves compaction
	// to clients. Default: 1h, but a standby leaves it to a cluster that others run.
	AutoCompaction Interval `json:"auto_compaction,omitempty"`
	// Quota is the size of database at which etcd refuses writes. Default: 8GiB,
	// or the quota of the cluster that it joins if that is larger.
	Quota Size `json:"quota,omitempty"`

	// AuthToken is as etcd's --auth-token, and must be what the other members
	// have: members whose tokens differ refuse each other's. Default: "simple".
	AuthToken string `json:"auth_token,omitempty"`
}

// Standby is the member that this node hosts if it is among the first under a
// discovery token, or is promoted. Its name and both URLs are required.
type Standby struct {
	// Name is the member's name, which no other node may have.
	Name string `json:"name,omitempty"`
	Embedded
	// ReplaceAfter is how long a voter that is hosted this way must be down
	// before this node takes its seat unasked. Default: never.
	ReplaceAfter caddy.Duration `json:"replace_after,omitempty"`
}

var memberName = regexp.MustCompile(`^[^\s=,]{1,253}$`)

func (c *Cluster) provisionMember(home string) (err error) {
	switch {
	case c.Embedded != nil:
		if err = c.describeMember(c.Embedded, c.name, filepath.Join(home, "data")); err != nil {
			return fmt.Errorf("embedded: %w", err)
		}
	case c.Standby != nil:
		s := c.Standby
		err = errors.Join(expand("name", &s.Name), notNegative(map[string]int64{"replace_after": int64(s.ReplaceAfter)}))
		if err == nil && !memberName.MatchString(s.Name) {
			err = errors.New("the name must be one word, without commas or equals signs")
		}
		if err = cmp.Or(err, c.describeMember(&s.Embedded, s.Name, filepath.Join(home, "standby")), c.checkReach()); err != nil {
			return fmt.Errorf("standby: %w", err)
		}
		if s.PeerTLS != nil {
			c.config.PeerTLS = c.member.PeerTLS
		}
	}
	return nil
}

// checkReach finds what would keep nodes with this config from a hosted member.
func (c *Cluster) checkReach() error {
	for option, address := range map[string]string{"client_url": c.member.ClientURL, "peer_url": c.member.PeerURL} {
		if u, err := url.Parse(address); err == nil && net.ParseIP(u.Hostname()).IsUnspecified() {
			return fmt.Errorf("%s is given to other nodes, so it cannot be %s; use this node's own address", option, u.Hostname())
		}
	}
	if c.member.ClientTLS.CA != "" && c.config.Upstream.TLS.Cert == "" {
		return errors.New("with a ca in client_tls, members ask the proxy for a certificate too; give the etcd block a tls block with ca, cert and key")
	}
	return nil
}

// describeMember gives dataDir the one spelling by which it is pooled.
func (c *Cluster) describeMember(e *Embedded, name, defaultDir string) (err error) {
	clientTLS, clientErr := e.ClientTLS.files("client_tls")
	peerTLS, peerErr := e.PeerTLS.files("peer_tls")
	err = errors.Join(
		clientErr, peerErr, expand("data_dir", &e.DataDir), notNegative(map[string]int64{"quota": int64(e.Quota)}),
		expandURL("client_url", &e.ClientURL, clientTLS.Cert != ""), expandURL("peer_url", &e.PeerURL, peerTLS.Cert != ""),
		checkServing("client", e.ClientTLS, e.ClientURL), checkServing("peer", e.PeerTLS, e.PeerURL),
	)
	err = errors.Join(err, cmp.Or(expand("auth_token", &e.AuthToken), tokens.Options(e.AuthToken).Check()))
	if e.AutoCompaction > 0 && time.Duration(e.AutoCompaction) < time.Second {
		err = errors.Join(err, errors.New("auto_compaction is less than 1s"))
	}
	if err != nil {
		return err
	}
	c.member = member.Config{
		Name: name, ClientURL: e.ClientURL, PeerURL: e.PeerURL, ClientTLS: clientTLS, PeerTLS: peerTLS,
		Compaction: time.Duration(e.AutoCompaction), Quota: int64(e.Quota), AuthToken: tokens.Options(e.AuthToken),
	}
	c.dataDir, err = filepath.Abs(cmp.Or(e.DataDir, defaultDir))
	return err
}

// checkServing refuses a TLS block that etcd would ignore, leaving a port open.
func checkServing(side string, t *TLS, address string) error {
	if t != nil && (t.Cert == "" || address == "") {
		return fmt.Errorf("%s_tls needs a cert, a key and an https %[1]s_url", side)
	}
	return nil
}

// hosts holds a *host by data directory alone, as a second open of the same data
// cannot succeed whatever else has changed.
var hosts = caddy.NewUsagePool()

// A host is a data directory, and either its embedded member or its standby node.
type host struct {
	dir *member.Dir
	log *movableLog
	// embedded is nil if it failed to start. Nothing then answers at endpoint.
	embedded *member.Embedded
	endpoint upstream.Endpoint

	// node works for the cluster of this name.
	node    *standby.Node
	cluster string

	// running is the Run of the embedded member, or of the node.
	running task
}

func (c *Cluster) startHost() error {
	if err := c.member.CheckFiles(); err != nil {
		return err
	}
	value, _, err := hosts.LoadOrNew(c.dataDir, c.newHost)
	if err != nil {
		return err
	}
	c.host = value.(*host)
	if (c.host.node != nil) != (c.Standby != nil) {
		return fmt.Errorf("data_dir %s cannot change between embedded and standby in a reload; restart Caddy", c.dataDir)
	}
	if c.host.node != nil && c.host.cluster != c.name {
		return fmt.Errorf("data_dir %s is the standby's of etcd %q, and cannot change names in a reload; restart Caddy", c.dataDir, c.host.cluster)
	}
	if err := c.host.checkReload(c.member); err != nil {
		return err
	}
	c.config.Standby = c.host.node
	if c.Embedded != nil {
		c.config.Embedded, c.config.Upstream.MemberSync = true, 0
		c.config.Upstream.Endpoints = []upstream.Endpoint{c.host.endpoint}
	}
	return nil
}

func (c *Cluster) newHost() (caddy.Destructor, error) {
	dir, err := member.OpenDir(c.dataDir)
	if err != nil {
		return nil, err
	}
	h := &host{dir: dir, log: newMovableLog(c.log)}
	if c.Standby != nil {
		h.node, h.cluster = standby.New(dir, h.log.Named("standby")), c.name
		return h, nil
	}
	if err := c.member.Check(site.Exiting()); err != nil {
		return nil, errors.Join(fmt.Errorf("embedded: %w", err), dir.Close())
	}
	// What is left to fail is the data, which is no reason to stop other sites.
	if h.embedded, err = member.StartEmbedded(site.Exiting(), dir, c.member, h.log.Named("member")); err != nil {
		h.log.Error("the embedded member did not start; repair or restore its data, and restart Caddy", zap.Error(err))
		h.endpoint = dir.Socket()
	} else {
		h.endpoint = h.embedded.Endpoint()
	}
	return h, nil
}

func (h *host) checkReload(wanted member.Config) error {
	switch {
	case h.node != nil:
		return h.node.CheckReload(wanted)
	case h.embedded != nil:
		return h.embedded.CheckReload(wanted)
	}
	return nil
}

// apply is called when c takes effect. Only then may a node join a cluster.
func (h *host) apply(c *Cluster) {
	h.log.moveTo(c.log)
	if h.embedded != nil {
		h.embedded.Configure(c.member)
		h.running.start(c.shared, h.embedded.Run)
	}
	if h.node == nil {
		return
	}
	h.node.Configure(standby.Config{
		Member: c.member, ReplaceAfter: time.Duration(c.Standby.ReplaceAfter), Discovery: c.config.Discovery, Upstream: c.shared.Upstream,
		Storage: c.config.Storage,
	})
	h.running.start(c.shared, h.node.Run)
}

func (h *host) Destruct() error {
	err := h.running.Destruct()
	if h.embedded != nil {
		h.embedded.Close()
	}
	return errors.Join(err, h.dir.Close())
}
