package grpcproxy

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"

	"go.etcd.io/etcd/client/pkg/v3/tlsutil"
)

// tlsVersions maps grpc-proxy's names to Caddy's, which sort in the same order.
var tlsVersions = map[string]string{"TLS1.2": "tls1.2", "TLS1.3": "tls1.3"}

func (f *Flags) servesTLS() bool { return f.certFile != "" || f.autoTLS }

// generatesCert is false if there is a certificate too, which wins.
func (f *Flags) generatesCert() bool { return f.certFile == "" && f.autoTLS }

func (f *Flags) versions() (lowest, highest string) {
	return tlsVersions[cmp.Or(f.minTLS, "TLS1.2")], tlsVersions[cmp.Or(f.maxTLS, "TLS1.3")]
}

func (f *Flags) checkTLS() error {
	if (f.certFile == "") != (f.keyFile == "") {
		return errors.New("--cert-file and --key-file go together")
	}
	for _, name := range []string{"trusted-ca-file", "client-crl-file", "tls-min-version", "tls-max-version", "listen-cipher-suites"} {
		if flag := f.set.Lookup(name); flag.Changed && !slices.Contains([]string{"", "[]"}, flag.Value.String()) && !f.servesTLS() {
			return fmt.Errorf("--%s would protect nothing, as clients are served without TLS; give --cert-file and --key-file", name)
		}
	}
	switch lowest, highest := f.versions(); {
	case f.crl != "" && f.trustedCA == "":
		return errors.New("--client-crl-file would protect nothing, as clients are not asked for a certificate; give --trusted-ca-file")
	case lowest == "" || highest == "":
		return errors.New("--tls-min-version and --tls-max-version take TLS1.2 or TLS1.3")
	case lowest > highest:
		return errors.New("--tls-min-version is above --tls-max-version")
	case lowest == tlsVersions["TLS1.3"] && len(f.ciphers) > 0:
		return errors.New("--listen-cipher-suites does not apply to TLS 1.3, which is all that --tls-min-version allows")
	}
	_, err := f.cipherNames()
	return err
}

// cipherNames returns Go's present name of each suite. etcd knows some older ones too.
func (f *Flags) cipherNames() (names []string, _ error) {
	for _, name := range f.ciphers {
		id, _ := tlsutil.GetCipherSuite(name)
		if !slices.ContainsFunc(tls.CipherSuites(), func(secure *tls.CipherSuite) bool { return secure.ID == id }) {
			return nil, fmt.Errorf("--listen-cipher-suites: %q is unknown, or too weak for Caddy", name)
		}
		names = append(names, tls.CipherSuiteName(id))
	}
	return names, nil
}

// certName is the name in a generated certificate.
func (l listener) certName() string {
	if l.host == "" || net.ParseIP(l.host).IsUnspecified() {
		return "localhost"
	}
	return l.host
}

// siteAddresses takes every host name, as grpc-proxy does.
func (f *Flags) siteAddresses(l listener) string {
	switch {
	case !l.secure:
		return "http://:" + l.port
	case f.generatesCert():
		return fmt.Sprintf("https://%s, https://:%s", net.JoinHostPort(l.certName(), l.port), l.port)
	}
	return "https://:" + l.port
}

func (t *translation) writeGlobalTLS(clients listener) {
	if !t.generatesCert() {
		t.line("auto_https off")
		if t.servesTLS() {
			t.note("--cert-file is read once; restart the proxy when it is renewed")
		}
		return
	}
	t.line("auto_https disable_redirects")
	t.line("skip_install_trust")
	t.line("default_sni", clients.certName())
	t.line("fallback_sni", clients.certName())
	place := "Caddy's data directory"
	if t.set.Changed("data-dir") {
		t.line("storage file_system", t.dataDir)
		place = t.dataDir
	}
	t.note("--auto-tls: the certificate comes from Caddy's internal authority; clients can trust pki/authorities/local/root.crt in %s", place)
}

func (t *translation) writeTLS() {
	directive := "tls internal"
	if !t.generatesCert() {
		directive = "tls " + quote(t.certFile) + " " + quote(t.keyFile)
	}
	t.block(directive, func() {
		lowest, highest := t.versions()
		t.line("protocols", lowest, highest)
		if names, _ := t.cipherNames(); len(names) > 0 {
			t.line("ciphers", names...)
		}
		if t.trustedCA != "" {
			t.block("client_auth", func() {
				t.line("mode require_and_verify")
				t.line("trust_pool file", t.trustedCA)
				t.lineIfSet("verifier etcd_crl", t.crl)
			})
		}
	})
}
