package upstream

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"time"
)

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
