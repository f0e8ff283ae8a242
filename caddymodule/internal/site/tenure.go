package site

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/internal/account"
)

// tenures holds a *tenure by its tenureKey.
var tenures = caddy.NewUsagePool()

// A tenure lasts while consecutive configs offer the same access at the same
// address. Streams belong to it, and not to the handler that accepted them.
type tenure struct {
	ctx context.Context
	end context.CancelCauseFunc
	// policy has the limits of the handler that holds it now.
	policy account.Policy
}

func (t *tenure) Destruct() error {
	t.end(errHandlerGone)
	return nil
}

type tenureKey struct {
	policy, variant, listen, host string
	guards                        [sha256.Size]byte
	// authorities is nil if there are none. Keys that trust the same certificates share the pointer.
	authorities *[]*x509.CertPool
}

// joined is the tenures of one handler.
type joined struct {
	// hosts are the patterns by which it is reached. For a handler in a named route,
	// they are those of the sites that invoke it.
	hosts []string
	// guards has an entry for each of hosts.
	guards []guards
	// tenures has a row for each listen address and host, in order, with one for each variant.
	// The first of a row has the limits for all of it.
	tenures [][]*tenure
	// keys are those that Close has to release.
	keys []tenureKey
}

// joinTenures joins or starts the tenures of the handler.
func (s *Site) joinTenures(config *serverConfig, policy string, listen, variants []string) {
	j := &s.joined
	j.hosts = config.hostsOf(s.handler)
	for _, host := range j.hosts {
		g, err := config.guardsOf(s.handler, host)
		if err != nil {
			s.log.Warn("every reload will end this handler's streams, because its guards cannot be compared", zap.Error(err))
			g.digest = sha256.Sum256([]byte(rand.Text()))
		}
		j.guards = append(j.guards, g)
	}
	for _, address := range listen {
		for i, host := range j.hosts {
			key := tenureKey{policy: policy, listen: address, host: host, guards: j.guards[i].digest, authorities: shareAuthorities(j.guards[i].authorities)}
			var row []*tenure
			for _, variant := range variants {
				key.variant = variant
				t, _, _ := tenures.LoadOrNew(key, newTenure)
				j.keys, row = append(j.keys, key), append(row, t.(*tenure))
			}
			j.tenures = append(j.tenures, row)
		}
	}
}

func newTenure() (caddy.Destructor, error) {
	t := new(tenure)
	t.ctx, t.end = context.WithCancelCause(exiting)
	return t, nil
}

// shareAuthorities returns the pointer that stands for these in a tenureKey.
func shareAuthorities(pools []*x509.CertPool) *[]*x509.CertPool {
	if len(pools) == 0 {
		return nil
	}
	for key := range tenures.Range {
		known := key.(tenureKey).authorities
		if known != nil && slices.EqualFunc(*known, pools, (*x509.CertPool).Equal) {
			return known
		}
	}
	return &pools
}
