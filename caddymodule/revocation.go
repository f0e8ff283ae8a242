package caddymodule

import (
	"crypto/x509"
	"errors"
	"fmt"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/crl"
)

func init() {
	caddy.RegisterModule(RevocationList{})
}

// RevocationList refuses the client certificates that a file lists, as etcd's
// --client-crl-file does. A change to the file applies from the next handshake.
// While the file cannot be read, every certificate is refused.
type RevocationList struct {
	// File holds one list in DER, or any number in PEM.
	File string `json:"file,omitempty"`

	list *crl.File
}

var errNoList = errors.New("etcd_crl takes one file, which holds a certificate revocation list")

// CaddyModule returns the Caddy module information.
func (RevocationList) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "tls.client_auth.verifier.etcd_crl", New: func() caddy.Module { return new(RevocationList) }}
}

// UnmarshalCaddyfile parses:
//
//	verifier etcd_crl <file>
func (l *RevocationList) UnmarshalCaddyfile(d *caddyfile.Dispenser) error {
	if d.Next(); text(&l.File).parse(d) != nil {
		return d.WrapErr(errNoList)
	}
	return nil
}

// Provision reads the file.
func (l *RevocationList) Provision(ctx caddy.Context) (err error) {
	if l.File == "" {
		return errNoList
	}
	if err := expand("file", &l.File); err != nil {
		return err
	}
	log := ctx.Logger()
	l.list, err = crl.Open(l.File, func(err error) { log.Error("every client certificate is refused", zap.Error(err)) })
	return err
}

// VerifyClientCertificate checks each certificate that the client has sent.
func (l *RevocationList) VerifyClientCertificate(sent [][]byte, _ [][]*x509.Certificate) error {
	for _, der := range sent {
		cert, err := x509.ParseCertificate(der)
		if err != nil {
			return fmt.Errorf("the client's certificate: %w", err)
		}
		if err := l.list.Check(cert); err != nil {
			return err
		}
	}
	return nil
}

var (
	_ caddy.Provisioner                  = (*RevocationList)(nil)
	_ caddytls.ClientCertificateVerifier = (*RevocationList)(nil)
	_ caddyfile.Unmarshaler              = (*RevocationList)(nil)
)
