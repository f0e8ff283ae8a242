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
	// named is set before any connection presents a certificate with a common
	// name, which etcd may take for a user.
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
