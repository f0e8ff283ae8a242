package caddymodule

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"path"
	"regexp"
	"strings"

	"github.com/caddyserver/caddy/v2/caddyconfig/caddyfile"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/discovery"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// Discover names a cluster by its discovery token. The members' addresses are
// remembered in Caddy's storage, so the token is needed only once.
type Discover struct {
	// Token is the token, or the whole URL that /new gave.
	Token string `json:"token,omitempty"`
	// Endpoints are the discovery service's addresses. Default: that URL's.
	Endpoints []string `json:"endpoints,omitempty"`
}

// parseDiscover parses "discover <token> <address...>" or "discover <token URL>".
func (c *Cluster) parseDiscover(d *caddyfile.Dispenser) error {
	args, err := arguments(d)
	if err != nil {
		return err
	}
	if len(args) == 0 || len(args) == 1 && !hasPlaceholder(args[0]) && !strings.Contains(args[0], "://") {
		return errDiscoverForm
	}
	if c.Discover = (&Discover{Token: args[0]}); len(args) == 1 {
		return nil
	}
	addresses := args[1:]
	for i, address := range addresses {
		if !hasPlaceholder(address) && !strings.ContainsAny(address, ", ") {
			addresses[i] = serviceAddress(address)
		}
	}
	return appendAddresses(&c.Discover.Endpoints, addresses)
}

var (
	errDiscoverForm = errors.New("it takes a token and the discovery service's address, or the token's URL")
	// anyToken also covers the tokens that people put into an etcd by hand.
	anyToken = regexp.MustCompile(`^[\w.-]{1,128}$`)
)

// client's errors do not repeat the token, which is a secret.
func (d *Discover) client(files upstream.TLS, secure bool) (discovery.Client, error) {
	c := discovery.Client{TLS: files}
	if err := errors.Join(expand("token", &d.Token), expandAll("endpoints", d.Endpoints)); err != nil {
		return c, err
	}
	c.Token = strings.TrimSpace(d.Token)
	addresses := upstream.SplitList(d.Endpoints...)
	if u, err := url.Parse(c.Token); err == nil && u.Host != "" {
		if _, c.Token = path.Split(strings.TrimRight(u.Path, "/")); len(addresses) == 0 {
			addresses = []string{u.Scheme + "://" + u.Host}
		}
	}
	if !anyToken.MatchString(c.Token) || len(addresses) == 0 {
		return c, errDiscoverForm
	}
	for _, address := range addresses {
		e, err := upstream.ParseEndpoint(serviceAddress(address), secure)
		if err != nil {
			return c, err
		}
		c.Endpoints = append(c.Endpoints, e)
	}
	return c, nil
}

// serviceAddress reads a web site's URL as an endpoint. It has the web's default
// ports, and its path, which may hold the token, means nothing to gRPC.
func serviceAddress(address string) string {
	u, err := url.Parse(address)
	if err != nil || u.Host == "" || webPorts[u.Scheme] == "" {
		return address
	}
	if u.Port() == "" {
		u.Host += webPorts[u.Scheme]
	}
	return (&url.URL{Scheme: u.Scheme, User: u.User, Host: u.Host}).String()
}

var webPorts = map[string]string{"http": ":80", "https": ":443"}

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
