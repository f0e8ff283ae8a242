package member

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/member/tokens"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// etcd's own defaults keep all history until 2 GiB are full, and then refuse writes.
const (
	defaultCompaction = time.Hour
	defaultQuota      = 8 << 30
)

// Config describes a member.
type Config struct {
	Name string
	// ClientURL and PeerURL are listened on and advertised. Either may be empty.
	ClientURL, PeerURL string
	// With a CA, each of these also requires a certificate of whoever connects.
	ClientTLS, PeerTLS upstream.TLS
	// Compaction is how much history to keep, or negative for all of it.
	Compaction time.Duration
	// Quota bounds the database, in bytes.
	Quota int64
	// AuthToken must make the same tokens as the other members do.
	AuthToken tokens.Options
}

// A Bootstrap says how a member without data starts. The zero value forms a
// cluster of one.
type Bootstrap struct {
	// Members is etcd's initial cluster: name=peerURL, separated by commas.
	Members  string
	Token    string
	Existing bool
}

// Registration is the ID, in hex, that the member has in a cluster formed under
// a discovery token.
func (c Config) Registration(token string) (string, error) {
	urls, err := types.NewURLs([]string{c.PeerURL})
	if err != nil {
		return "", err
	}
	return membership.NewMember(c.Name, urls, token, nil).ID.String(), nil
}

// CheckFiles reports a certificate or key that cannot be read.
func (c Config) CheckFiles() error {
	_, clientErr := c.ClientTLS.Load()
	_, peerErr := c.PeerTLS.Load()
	_, tokenErr := c.AuthToken.Load()
	return errors.Join(clientErr, peerErr, tokenErr)
}

// Check reports what would keep the member from starting now.
func (c Config) Check() error {
	for _, address := range []string{c.ClientURL, c.PeerURL} {
		listen, _, err := urlsOf(address)
		if err != nil {
			return err
		}
		if len(listen) > 0 && !strings.HasPrefix(address, "unix") {
			l, err := net.Listen("tcp", listen[0].Host)
			if err != nil {
				return err
			}
			// It stays open, in case both addresses are the same.
			defer l.Close()
		}
	}
	return c.CheckFiles()
}

// urlsOf returns what to listen on for an address. etcd binds only to IP
// addresses, so for a host name it is all of them.
func urlsOf(address string) (listen, advertise []url.URL, err error) {
	if address == "" {
		return nil, nil, nil
	}
	u, err := url.Parse(address)
	if err != nil {
		return nil, nil, fmt.Errorf("the member's address: %w", err)
	}
	bind := *u
	if _, err := netip.ParseAddr(u.Hostname()); err != nil && u.Hostname() != "localhost" && u.Port() != "" {
		bind.Host = net.JoinHostPort("0.0.0.0", u.Port())
	}
	return []url.URL{bind}, []url.URL{*u}, nil
}

func tlsInfo(t upstream.TLS) transport.TLSInfo {
	return transport.TLSInfo{CertFile: t.Cert, KeyFile: t.Key, TrustedCAFile: t.CA, ClientCertAuth: t.CA != "", ServerName: t.ServerName}
}

func (c Config) forEtcd(dir, socket string, how Bootstrap) (*embed.Config, error) {
	ec := embed.NewConfig()
	ec.Name, ec.Dir = c.Name, dir
	ec.ClientTLSInfo, ec.PeerTLSInfo = tlsInfo(c.ClientTLS), tlsInfo(c.PeerTLS)
	ec.QuotaBackendBytes = cmp.Or(c.Quota, defaultQuota)
	ec.AuthToken = cmp.Or(string(c.AuthToken), ec.AuthToken)
	if c.Compaction >= 0 {
		ec.AutoCompactionMode, ec.AutoCompactionRetention = embed.CompactorModePeriodic, cmp.Or(c.Compaction, defaultCompaction).String()
	}

	own := []url.URL{{Scheme: "unix", Path: socket}}
	listen, advertise, err := urlsOf(c.ClientURL)
	if err != nil {
		return nil, err
	}
	if ec.ListenClientUrls, ec.AdvertiseClientUrls = append(listen, own...), advertise; advertise == nil {
		ec.AdvertiseClientUrls = own
	}
	if ec.ListenPeerUrls, advertise, err = urlsOf(c.PeerURL); advertise != nil {
		ec.AdvertisePeerUrls = advertise
	}

	ec.InitialCluster = cmp.Or(how.Members, ec.InitialClusterFromName(ec.Name))
	ec.InitialClusterToken = cmp.Or(how.Token, ec.InitialClusterToken)
	if how.Existing {
		ec.ClusterState = embed.ClusterStateFlagExisting
	}
	return ec, err
}
