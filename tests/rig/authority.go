package rig

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"math/big"
	"net"
	"os"
	"path/filepath"
	"time"
)

// An Authority issues certificates for loopback and etcd.test, to servers and clients alike.
type Authority struct {
	// File holds its certificate, and KeyFile its key.
	File, KeyFile string

	tb   TB
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// A KeyPair is the paths of two PEM files.
type KeyPair struct{ Cert, Key string }

// NewAuthority makes one that nothing trusts yet.
func NewAuthority(tb TB) *Authority {
	tb.Helper()
	a := &Authority{tb: tb, cert: &x509.Certificate{
		Subject: pkix.Name{CommonName: rand.Text()}, IsCA: true, BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}}
	a.key = a.newKey()
	a.File, a.KeyFile = a.sign(a.cert, a.key), a.writeKey(a.key)
	a.cert = a.load(KeyPair{a.File, a.KeyFile}).Leaf
	return a
}

// Issue signs a certificate with a common name.
func (a *Authority) Issue(name string) KeyPair {
	a.tb.Helper()
	key := a.newKey()
	return KeyPair{Key: a.writeKey(key), Cert: a.sign(&x509.Certificate{
		Subject:     pkix.Name{CommonName: name},
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		DNSNames:    []string{"etcd.test"},
		KeyUsage:    x509.KeyUsageDigitalSignature,
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}, key)}
}

// Trusting returns a client's config that trusts a, and presents pairs.
func (a *Authority) Trusting(pairs ...KeyPair) *tls.Config {
	a.tb.Helper()
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AddCert(a.cert)
	for _, pair := range pairs {
		config.Certificates = append(config.Certificates, a.load(pair))
	}
	return config
}

// Revoke returns a revocation list of pairs, in DER.
func (a *Authority) Revoke(pairs ...KeyPair) []byte {
	a.tb.Helper()
	now := time.Now()
	list := &x509.RevocationList{Number: big.NewInt(now.UnixNano()), ThisUpdate: now, NextUpdate: now.Add(time.Hour)}
	for _, pair := range pairs {
		entry := x509.RevocationListEntry{SerialNumber: a.load(pair).Leaf.SerialNumber, RevocationTime: now}
		list.RevokedCertificateEntries = append(list.RevokedCertificateEntries, entry)
	}
	der, err := x509.CreateRevocationList(rand.Reader, list, a.cert, a.key)
	a.check(err)
	return der
}

func (a *Authority) load(pair KeyPair) tls.Certificate {
	cert, err := tls.LoadX509KeyPair(pair.Cert, pair.Key)
	a.check(err)
	return cert
}

func (a *Authority) newKey() *ecdsa.PrivateKey {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	a.check(err)
	return key
}

func (a *Authority) writeKey(key *ecdsa.PrivateKey) (file string) {
	der, err := x509.MarshalECPrivateKey(key)
	a.check(err)
	return a.write("EC PRIVATE KEY", der)
}

func (a *Authority) sign(template *x509.Certificate, key *ecdsa.PrivateKey) (file string) {
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(time.Hour)
	der, err := x509.CreateCertificate(rand.Reader, template, a.cert, &key.PublicKey, a.key)
	a.check(err)
	return a.write("CERTIFICATE", der)
}

func (a *Authority) write(kind string, der []byte) (file string) {
	file = filepath.Join(a.tb.TempDir(), "file.pem")
	a.check(os.WriteFile(file, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
	return file
}

func (a *Authority) check(err error) {
	a.tb.Helper()
	if err != nil {
		a.tb.Fatalf("the test's certificate authority: %v", err)
	}
}
