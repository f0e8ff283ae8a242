package standby

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/tests/rig"
)

// An identity is a certificate for loopback that is its own authority. Whoever
// holds it trusts the others who do.
type identity struct{ cert, key string }

func newIdentity(t *testing.T, name string) identity {
	t.Helper()
	cert, key, _ := rig.SelfSigned(t, name)
	return identity{cert, key}
}

func (id identity) block(option string) string {
	return fmt.Sprintf("\n%s {\nca %s\ncert %[2]s\nkey %s\n}\n", option, id.cert, id.key)
}

// presenting returns a config that trusts id, and presents own.
func (id identity) presenting(t *testing.T, own identity) *tls.Config {
	t.Helper()
	config, err := upstream.TLS{CA: id.cert, Cert: own.cert, Key: own.key}.Load()
	require.NoError(t, err)
	return config
}

// requireOnly checks that addr serves holders of id, and nobody else.
func (id identity) requireOnly(t *testing.T, addr string, stranger identity) {
	t.Helper()
	serves := func(scheme string, config *tls.Config) bool {
		client := http.Client{Timeout: patience, Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
		resp, err := client.Get(scheme + "://" + addr + "/version")
		return err == nil && resp.Body.Close() == nil && resp.StatusCode == http.StatusOK
	}
	require.True(t, serves("https", id.presenting(t, id)))
	require.False(t, serves("https", id.presenting(t, stranger)), "another authority's certificate")
	require.False(t, serves("https", id.presenting(t, identity{})), "no certificate")
	require.False(t, serves("http", nil), "no TLS")
}
