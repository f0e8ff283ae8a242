package access

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// An authority issues certificates for loopback, to servers and clients alike.
type authority struct {
	t    *testing.T
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
	// file holds cert, and keyFile key.
	file, keyFile string
}

// A keyPair is the paths of two PEM files.
type keyPair struct{ cert, key string }

func newAuthority(t *testing.T) *authority {
	t.Helper()
	a := &authority{t: t}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: rand.Text()}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
	}
	a.key = a.newKey()
	a.cert = template
	a.file, a.keyFile = a.sign(template, a.key), a.writeKey(a.key)
	return a
}

func (a *authority) issue(name string) keyPair {
	a.t.Helper()
	key := a.newKey()
	return keyPair{key: a.writeKey(key), cert: a.sign(&x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		DNSNames:    []string{"etcd.test"},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, key)}
}

// trusting returns a client's config that trusts a, and presents pairs.
func (a *authority) trusting(pairs ...keyPair) *tls.Config {
	a.t.Helper()
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	root, err := os.ReadFile(a.file)
	require.NoError(a.t, err)
	require.True(a.t, config.RootCAs.AppendCertsFromPEM(root))
	for _, pair := range pairs {
		cert, err := tls.LoadX509KeyPair(pair.cert, pair.key)
		require.NoError(a.t, err)
		config.Certificates = append(config.Certificates, cert)
	}
	return config
}

func (a *authority) newKey() *ecdsa.PrivateKey {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(a.t, err)
	return key
}

func (a *authority) writeKey(key *ecdsa.PrivateKey) (file string) {
	der, err := x509.MarshalECPrivateKey(key)
	require.NoError(a.t, err)
	return a.write("EC PRIVATE KEY", der)
}

func (a *authority) sign(template *x509.Certificate, key *ecdsa.PrivateKey) (file string) {
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(time.Hour)
	der, err := x509.CreateCertificate(rand.Reader, template, a.cert, &key.PublicKey, a.key)
	require.NoError(a.t, err)
	return a.write("CERTIFICATE", der)
}

func (a *authority) write(kind string, der []byte) (file string) {
	file = filepath.Join(a.t.TempDir(), "file.pem")
	require.NoError(a.t, os.WriteFile(file, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
	return file
}
