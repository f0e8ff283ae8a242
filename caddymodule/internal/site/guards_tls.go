package site

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddytls"
)

const clientAuthField = "client_authentication"

// unguardingTLSFields say how the server presents itself, not whom it accepts.
var unguardingTLSFields = []string{"match", "certificate_selection", "alpn", "default_sni", "fallback_sni", "insecure_secrets_log"}

// A tlsGuard is what one connection policy asks of the clients that it matches.
type tlsGuard struct {
	Match, Demands object
	// Lists is the contents of the files that list accepted or revoked certificates.
	Lists [][]byte
}

// tlsGuards returns the connection policies that may apply to the clients of host,
// and the authorities that those trust.
func (c *serverConfig) tlsGuards(host string, otherHosts []string) (policies []tlsGuard, authorities []*x509.CertPool, err error) {
	policies = []tlsGuard{} // Having none must encode alike, however it came about.
	for i, fields := range c.TLSPolicies {
		match, _ := fields["match"].(object)
		p := tlsGuard{Match: maps.Clone(match), Demands: maps.Clone(fields)}
		maps.DeleteFunc(p.Demands, func(name string, _ any) bool { return slices.Contains(unguardingTLSFields, name) })

		names := hostPatterns(p.Match["sni"])
		onlyOtherSites := len(names) > 0 && !slices.ContainsFunc(names, func(name string) bool { return !slices.Contains(otherHosts, name) })
		if covers(names, host) {
			delete(p.Match, "sni")
		} else if onlyOtherSites {
			continue
		}
		if len(p.Match) == 0 {
			p.Match = nil
		}
		p.Lists, err = readLists(fields)
		if err != nil {
			return nil, nil, err
		}
		policies = append(policies, p)
		if loaded := c.server.TLSConnPolicies[i].TLSConfig; loaded != nil && loaded.ClientCAs != nil {
			authorities = append(authorities, loaded.ClientCAs)
		}
		// The first policy that matches is used. A client that dials an IP address
		// sends no name, and may get a later one.
		if p.Match == nil && net.ParseIP(host) == nil {
			break
		}
	}
	// Caddy adds a last policy that asks nothing of anyone, or leaves it out, by what
	// other sites need.
	for len(policies) > 0 && policies[len(policies)-1].Match == nil && len(policies[len(policies)-1].Demands) == 0 {
		policies = policies[:len(policies)-1]
	}
	return policies, authorities, nil
}

// TrustsPublicAuthorities reports whether one of the server's policies verifies clients without
// saying against what, so that Go takes the system's authorities.
func (s *Site) TrustsPublicAuthorities() bool {
	return slices.ContainsFunc(s.server.TLSConnPolicies, func(p *caddytls.ConnectionPolicy) bool {
		auth := p.ClientAuthentication
		if auth == nil || auth.Mode != "require_and_verify" && auth.Mode != "verify_if_given" {
			return false
		}
		return len(auth.CARaw) == 0 && len(auth.TrustedCACerts) == 0 && len(auth.TrustedCACertPEMFiles) == 0 //nolint:staticcheck // They still work.
	})
}

// readLists reads what an "etcd_crl" verifier and the loaders of a "leaf" verifier read in some policies.
// Verifiers do not show what they loaded.
func readLists(policies ...object) (contents [][]byte, err error) {
	read := func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
			return nil // Caddy would have failed on such an entry, had it needed it.
		}
		content, err := os.ReadFile(path)
		contents = append(contents, content)
		return err
	}
	visit := func(fields object) {
		if path, ok := fields["file"].(string); ok && fields["verifier"] == "etcd_crl" {
			err = errors.Join(err, read(caddy.NewReplacer().ReplaceKnown(path, ""), nil, nil))
		}
		switch loader := fields["loader"]; loader {
		case nil, "pem":
		case "file", "folder":
			for _, path := range slices.Concat(stringsIn(fields["files"]), stringsIn(fields["folders"])) {
				err = errors.Join(err, filepath.WalkDir(caddy.NewReplacer().ReplaceKnown(path, ""), read))
			}
		default:
			err = errors.Join(err, fmt.Errorf("the client certificates of the loader %q cannot be read; keep them in files", loader))
		}
	}
	for _, policy := range policies {
		eachObject(policy[clientAuthField], visit)
	}
	return contents, err
}
