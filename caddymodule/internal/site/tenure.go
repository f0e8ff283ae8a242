package site

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/x509"
	"slices"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyetcd/caddy-etcd/internal/account"
)

var (
	// tenures holds a *tenure by its tenureKey.
	tenures = caddy.NewUsagePool()
	// variantTenures holds a *tenure by its variantKey.
	variantTenures = caddy.NewUsagePool()
)

// A tenure lasts while consecutive configs offer the same access at the same
// address. Streams belong to it, and not to the handler that accepted them.
type tenure struct {
	ctx context.Context
	end context.CancelCauseFunc
	// policy has the limits of the handler that holds it now.
	policy account.Policy
}

func newTenure(within context.Context) *tenure {
	t := new(tenure)
	t.ctx, t.end = context.WithCancelCause(within)
	return t
}

func (t *tenure) Destruct() error {
	t.end(errHandlerGone)
	return nil
}

type tenureKey struct {
	policy, listen, host string
	guards               [sha256.Size]byte
	// authorities is nil if there are none. Keys that are otherwise equal share the
	// pointer if they trust the same certificates.
	authorities *[]*x509.CertPool
}

// joined is the tenures of one handler.
type joined struct {
	// hosts are the patterns by which it is reached. For a handler in a named route,
	// they are those of the sites that invoke it.
	hosts []string
	// guards has an entry for each of hosts.
	guards []guards
	// keys and tenures have an entry for each listen address and host, in order.
	keys    []tenureKey
	tenures []*tenure
	// variants has, for each of tenures, a shorter one for each of the handler's variants.
	variants    [][]*tenure
	variantKeys []variantKey
	// incomparable is why the guards cannot be compared, if they cannot.
	incomparable error
}

type variantKey struct {
	within      *tenure
	description string
}

// joinVariants leaves the caller to delete their keys from variantTenures when done.
func (j *joined) joinVariants(descriptions []string) {
	if len(descriptions) == 0 {
		return
	}
	j.variants = make([][]*tenure, len(j.tenures))
	for i, within := range j.tenures {
		for _, description := range descriptions {
			key := variantKey{within, description}
			t, _, _ := variantTenures.LoadOrNew(key, func() (caddy.Destructor, error) { return newTenure(within.ctx), nil })
			j.variantKeys, j.variants[i] = append(j.variantKeys, key), append(j.variants[i], t.(*tenure))
		}
	}
}

// joinTenures joins or starts the tenures of a handler. The caller deletes their
// keys from tenures when done.
func joinTenures(config *serverConfig, handler caddy.Module, policy string, listen []string) (j joined) {
	j.hosts = config.hostsOf(handler)
	for _, host := range j.hosts {
		g, err := config.guardsOf(handler, host)
		if err != nil {
			g.digest, j.incomparable = sha256.Sum256([]byte(rand.Text())), err
		}
		j.guards = append(j.guards, g)
	}
	for _, address := range listen {
		for i, host := range j.hosts {
			key, t := joinTenure(policy, address, host, j.guards[i])
			j.keys, j.tenures = append(j.keys, key), append(j.tenures, t)
		}
	}
	return j
}

func joinTenure(policy, listen, host string, g guards) (tenureKey, *tenure) {
	key := tenureKey{policy: policy, listen: listen, host: host, guards: g.digest}
	if len(g.authorities) > 0 {
		shared := &g.authorities
		tenures.Range(func(k, _ any) bool {
			other := k.(tenureKey)
			key.authorities = other.authorities
			if other == key && other.authorities != nil && slices.EqualFunc(*other.authorities, g.authorities, (*x509.CertPool).Equal) {
				shared = other.authorities
			}
			return true
		})
		key.authorities = shared
	}
	value, _, _ := tenures.LoadOrNew(key, func() (caddy.Destructor, error) { return newTenure(exiting), nil })
	return key, value.(*tenure)
}
