package site

import (
	"crypto/sha256"
	"crypto/x509"
	"net"
	"slices"
	"sync"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/h2"
)

// terms are all that a connection has passed before its first request. A new config may
// take it over only if it would have had to pass the same.
type terms struct {
	address, protocols string
	// digest covers the use of TLS, its policies and the other listener wrappers. It is zero if those
	// could not be read, and then equals no other.
	digest      [sha256.Size]byte
	authorities []*x509.CertPool
}

func (t terms) equal(other terms) bool {
	return t.digest != [sha256.Size]byte{} && t.digest == other.digest && t.address == other.address && t.protocols == other.protocols &&
		slices.EqualFunc(t.authorities, other.authorities, (*x509.CertPool).Equal)
}

func (s *loadedServer) readTerms() (t terms, err error) {
	config, err := s.config()
	if err != nil {
		return terms{}, err
	}
	lists, err := readLists(config.TLSPolicies...)
	if err != nil {
		return terms{}, err
	}
	for _, policy := range s.TLSConnPolicies {
		if policy.TLSConfig != nil && policy.TLSConfig.ClientCAs != nil {
			t.authorities = append(t.authorities, policy.TLSConfig.ClientCAs)
		}
	}
	t.digest, err = digestOf([]any{len(s.TLSConnPolicies) > 0, s.httpPort, config.TLSPolicies, lists, config.otherWrappers()})
	return t, err
}

// holders are the HTTP/2 servers that have a listener or a connection, oldest first.
var holders struct {
	sync.Mutex
	all []holder
}

type holder struct {
	terms  terms
	server *h2.Server
}

// listen joins the newest server that has these terms, or starts one.
func listen(inner net.Listener, config h2.Config, t terms) *h2.Listener {
	holders.Lock()
	defer holders.Unlock()
	var earlier *h2.Server
	for _, h := range holders.all {
		if h.terms.equal(t) {
			earlier = h.server
		}
	}
	l := h2.Listen(inner, config, earlier)
	if server := l.Server(); server != earlier {
		holders.all = append(holders.all, holder{t, server})
		contain.Go(func() {
			<-server.Finished()
			holders.Lock()
			defer holders.Unlock()
			holders.all = slices.DeleteFunc(holders.all, func(h holder) bool { return h.server == server })
		})
	}
	return l
}

func allHolders() []holder {
	holders.Lock()
	defer holders.Unlock()
	return slices.Clone(holders.all)
}
