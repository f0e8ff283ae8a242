package caddymodule

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// SRV names a cluster by etcd's DNS records: _etcd-client-ssl._tcp, and without a
// tls block _etcd-client._tcp too. They are looked up again every 5 seconds.
type SRV struct {
	// Domain is what the records are under.
	Domain string `json:"domain,omitempty"`
	// Name is a suffix for the service, as etcd's --discovery-srv-name.
	Name string `json:"name,omitempty"`
	// Resolvers are the IP addresses of DNS servers, for the records and their
	// hosts. The port defaults to 53. Default: the system's.
	Resolvers []string `json:"resolvers,omitempty"`
}

var (
	errNoDomain = errors.New("it takes a domain, such as example.com")
	domainName  = regexp.MustCompile(`^[a-zA-Z\d][\w-]{0,62}(\.[\w-]{1,63})*\.?$`)
	serviceName = regexp.MustCompile(`^[\w-]{0,46}$`)
)

// parseSRV parses "srv <domain> { ... }".
func (c *Cluster) parseSRV(d *caddyfile.Dispenser) error {
	if !d.NextArg() {
		return errNoDomain
	}
	c.SRV = &SRV{Domain: d.Val()}
	return options{"name": text(&c.SRV.Name), "resolvers": words(&c.SRV.Resolvers)}.parseBlock(d)
}

// records takes the cluster's tls block, which may be nil.
func (s *SRV) records(tls *TLS) (cluster.SRV, error) {
	if err := errors.Join(expand("domain", &s.Domain), expand("name", &s.Name), expandAll("resolvers", s.Resolvers)); err != nil {
		return cluster.SRV{}, err
	}
	records := cluster.SRV{
		Domain: strings.TrimSpace(s.Domain), Name: strings.TrimSpace(s.Name),
		TLSOnly: tls != nil, InDomain: tls != nil && tls.CA == "" && tls.ServerName == "",
	}
	if !domainName.MatchString(records.Domain) {
		return records, fmt.Errorf("%q is not a domain; give one such as example.com, without the service's labels", s.Domain)
	}
	if !serviceName.MatchString(records.Name) {
		return records, fmt.Errorf("name: %q is not up to 46 letters, digits and dashes", s.Name)
	}
	for _, address := range upstream.SplitList(s.Resolvers...) {
		if ip, err := netip.ParseAddr(strings.Trim(address, "[]")); err == nil {
			address = net.JoinHostPort(ip.String(), "53")
		} else if _, err := netip.ParseAddrPort(address); err != nil {
			return records, fmt.Errorf("resolvers: %q is not an IP address, with or without a port", address)
		}
		records.Resolvers = append(records.Resolvers, address)
	}
	return records, nil
}
