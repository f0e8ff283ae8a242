package upstream

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"
)

// TLS names the files that secure connections to etcd. They are read for every
// handshake, so that rotating them needs no reload.
type TLS struct {
	CA, Cert, Key string
	ServerName    string
	// systemRoots makes CA an addition to the system's authorities.
	systemRoots bool
	// signFor, unless zero, has a certificate signed in place of Cert.
	signFor Identity
}

// Load reads the files.
func (t TLS) Load() (*tls.Config, error) {
	cfg := &tls.Config{ServerName: t.ServerName, MinVersion: tls.VersionTLS12}
	if t.CA != "" {
		pem, err := os.ReadFile(t.CA)
		if err != nil {
			return nil, fmt.Errorf("tls ca: %w", err)
		}
		if cfg.RootCAs = x509.NewCertPool(); t.systemRoots {
			if system, err := x509.SystemCertPool(); err == nil {
				cfg.RootCAs = system
			}
		}
		if !cfg.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("tls ca: %s holds no PEM certificate", t.CA)
		}
	}
	if t.signFor != (Identity{}) {
		cert, err := t.signFor.Issuer.sign(t.signFor.User)
		// Go would hold back a certificate that etcd does not ask for, and the caller would be anonymous.
		cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return cert, nil }
		return cfg, err
	}
	if t.Cert != "" {
		cert, err := tls.LoadX509KeyPair(t.Cert, t.Key)
		if err != nil {
			return nil, fmt.Errorf("tls cert %s and key %s: %w", t.Cert, t.Key, err)
		}
		cfg.Certificates = []tls.Certificate{cert}
	}
	return cfg, nil
}

// fileCredentials is gRPC's TLS, on files as they are at each handshake.
type fileCredentials struct {
	credentials.TransportCredentials
	files TLS
	// named is set before any connection presents the proxy's own certificate with a
	// common name, which etcd may take for a user.
	named *atomic.Bool
}

func (c fileCredentials) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	cfg, err := c.files.Load()
	if err != nil {
		return nil, nil, err
	}
	if len(cfg.Certificates) > 0 && cfg.Certificates[0].Leaf.Subject.CommonName != "" {
		c.named.Store(true)
	}
	return credentials.NewTLS(cfg).ClientHandshake(ctx, authority, conn)
}

func (c fileCredentials) Clone() credentials.TransportCredentials { return c }

// A certificate is signed for one connection, and is looked at only in its handshake. So it
// needs to be valid just for as long as two clocks may differ.
const certificateSlack = 10 * time.Minute

// An Issuer names the files of an authority that etcd trusts for its clients. They are read for
// every certificate, so that rotating them needs no reload.
type Issuer struct{ Cert, Key string }

// Load reads the files, and checks that they can sign certificates now.
func (i Issuer) Load() (tls.Certificate, error) {
	authority, err := tls.LoadX509KeyPair(i.Cert, i.Key)
	switch {
	case err != nil:
		return authority, fmt.Errorf("issuer %s and %s: %w", i.Cert, i.Key, err)
	case !authority.Leaf.IsCA:
		return authority, fmt.Errorf("issuer %s is not a certificate authority", i.Cert)
	case time.Now().After(authority.Leaf.NotAfter):
		return authority, fmt.Errorf("issuer %s expired on %s", i.Cert, authority.Leaf.NotAfter.Format(time.DateOnly))
	}
	return authority, nil
}

// sign returns a client certificate for name, with a key that never leaves memory.
func (i Issuer) sign(name string) (*tls.Certificate, error) {
	authority, err := i.Load()
	if err != nil {
		return nil, err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	signed, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: time.Now().Add(-certificateSlack), NotAfter: time.Now().Add(certificateSlack),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, authority.Leaf, key.Public(), authority.PrivateKey)
	if err != nil {
		return nil, fmt.Errorf("issuer %s: %w", i.Cert, err)
	}
	return &tls.Certificate{Certificate: append([][]byte{signed}, authority.Certificate...), PrivateKey: key}, nil
}
