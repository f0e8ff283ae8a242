package discovery

import (
	"crypto/tls"
	"testing"

	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// A certificate is for loopback, at either end of a connection, and is its own
// authority.
type certificate struct {
	// cert and key are PEM files.
	cert, key string
	trust     *tls.Config
}

func newCertificate(t *testing.T) certificate {
	t.Helper()
	cert, key, roots := rig.SelfSigned(t, "test")
	return certificate{cert, key, &tls.Config{RootCAs: roots}}
}

// directive is Caddy's, for a site.
func (c certificate) directive() string { return "tls " + c.cert + " " + c.key }
