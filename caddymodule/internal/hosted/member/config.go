package member

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/url"
	"slices"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/client/pkg/v3/types"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member/tokens"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// usualQuota is the largest that etcd advises. Its own default is 2 GiB.
const usualQuota = 8 << 30

// Config describes a member.
type Config struct {
	Name string
	// ClientURL and PeerURL are listened on and advertised. Either may be empty.
	ClientURL, PeerURL string
	// With a CA, each of these also requires a certificate of whoever connects.
	ClientTLS, PeerTLS upstream.TLS
	// Compaction is how much history to keep, negative for all of it, or 0 if that is not
	// configured. The member's owner decides what follows from it, and calls Retain.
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
func (c Config) Check(ctx context.Context) error {
	for _, address := range []string{c.ClientURL, c.PeerURL} {
		listen, _, err := urlsOf(ctx, address)
		if err != nil {
			return err
		}
		for _, u := range slices.DeleteFunc(listen, isSocket) {
			l, err := net.Listen("tcp", u.Host)
			if err != nil {
				return err
			}
			// It stays open, in case both addresses are the same.
			defer l.Close()
		}
	}
	return c.CheckFiles()
}

func tlsInfo(t upstream.TLS) transport.TLSInfo {
	return transport.TLSInfo{CertFile: t.Cert, KeyFile: t.Key, TrustedCAFile: t.CA, ClientCertAuth: t.CA != "", ServerName: t.ServerName}
}

func (c Config) forEtcd(ctx context.Context, dir, socket string, how Bootstrap) (*embed.Config, error) {
	ec := embed.NewConfig()
	ec.Name, ec.Dir = c.Name, dir
	ec.ClientTLSInfo, ec.PeerTLSInfo = tlsInfo(c.ClientTLS), tlsInfo(c.PeerTLS)
	ec.QuotaBackendBytes, ec.AuthToken = c.Quota, string(c.AuthToken)

	own := []url.URL{{Scheme: "unix", Path: socket}}
	listen, advertise, err := urlsOf(ctx, c.ClientURL)
	if err != nil {
		return nil, err
	}
	if ec.ListenClientUrls, ec.AdvertiseClientUrls = append(listen, own...), advertise; advertise == nil {
		ec.AdvertiseClientUrls = own
	}
	if ec.ListenPeerUrls, advertise, err = urlsOf(ctx, c.PeerURL); advertise != nil {
		ec.AdvertisePeerUrls = advertise
	}

	ec.InitialCluster = cmp.Or(how.Members, ec.InitialClusterFromName(ec.Name))
	ec.InitialClusterToken = cmp.Or(how.Token, ec.InitialClusterToken)
	if how.Existing {
		ec.ClusterState = embed.ClusterStateFlagExisting
	}
	return ec, err
}
