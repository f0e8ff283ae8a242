package upstream

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"sync/atomic"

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
