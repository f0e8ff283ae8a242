package standby

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// An identity is a certificate for loopback that is its own authority. Whoever
// holds it trusts the others who do.
type identity struct{ cert, key string }

func newIdentity(t *testing.T, name string) identity {
	t.Helper()
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	require.NoError(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	require.NoError(t, err)
	id := identity{filepath.Join(t.TempDir(), "cert.pem"), filepath.Join(t.TempDir(), "key.pem")}
	require.NoError(t, os.WriteFile(id.cert, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600))
	require.NoError(t, os.WriteFile(id.key, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600))
	return id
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
