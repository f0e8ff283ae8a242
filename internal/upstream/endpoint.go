package upstream

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
)

const defaultPort = "2379"

// An Endpoint is where a member listens for clients.
type Endpoint struct {
	// Network is "tcp" or "unix".
	Network string
	// Address is host:port, or a socket's path.
	Address string
	TLS     bool
}

// String returns the endpoint as a URL that ParseEndpoint accepts.
func (e Endpoint) String() string {
	scheme := "http"
	if e.Network == "unix" {
		scheme = "unix"
	}
	if e.TLS {
		scheme += "s"
	}
	return scheme + "://" + e.Address
}

// URLs returns the String of each endpoint.
func URLs(endpoints []Endpoint) (urls []string) {
	for _, e := range endpoints {
		urls = append(urls, e.String())
	}
	return urls
}

// SplitList returns the items of lists that are separated by commas or spaces.
func SplitList(lists ...string) []string {
	return strings.Fields(strings.ReplaceAll(strings.Join(lists, " "), ",", " "))
}

// ParseEndpoints parses every item of lists; see SplitList and ParseEndpoint.
func ParseEndpoints(lists []string, secure bool) ([]Endpoint, error) {
	var endpoints []Endpoint
	for _, item := range SplitList(lists...) {
		e, err := ParseEndpoint(item, secure)
		if err != nil {
			return nil, err
		}
		endpoints = append(endpoints, e)
	}
	return endpoints, nil
}

// ParseEndpoint accepts an address in etcd's or Caddy's notation. One that has
// no scheme uses TLS if secure is set.
func ParseEndpoint(s string, secure bool) (Endpoint, error) {
	if strings.Contains(s, "@") && !strings.HasPrefix(s, "unix") {
		// The text is not repeated, as it may hold a password.
		return Endpoint{}, errors.New("an endpoint holds a user name; use the username and password options")
	}
	e, err := parseEndpoint(s, secure)
	if err != nil {
		return Endpoint{}, fmt.Errorf("endpoint %q: %w", s, err)
	}
	return e, nil
}

var (
	unixPrefix = regexp.MustCompile(`^unix(s?)(://|:|/)`)
	hostName   = regexp.MustCompile(`^[\w-]+(\.[\w-]+)*\.?$`)
)

func parseEndpoint(s string, secure bool) (Endpoint, error) {
	if m := unixPrefix.FindStringSubmatch(s); m != nil {
		if len(s) == len(m[0]) {
			return Endpoint{}, errors.New("the socket has no path")
		}
		return Endpoint{Network: "unix", Address: s[len(m[0]):], TLS: m[1] != ""}, nil
	}
	if scheme, rest, ok := strings.Cut(s, "://"); ok {
		scheme = strings.ToLower(scheme)
		if scheme != "http" && scheme != "https" {
			return Endpoint{}, fmt.Errorf("the scheme %q is none of http, https, unix and unixs", scheme)
		}
		s, secure = rest, scheme == "https"
	}
	s = strings.TrimRight(s, "/")
	if strings.ContainsAny(s, "/?#") {
		return Endpoint{}, errors.New("it has a path; give only the host and port")
	}
	host, port, err := net.SplitHostPort(s)
	if err != nil {
		host, port = s, defaultPort
		if strings.HasPrefix(s, "[") && strings.HasSuffix(s, "]") {
			host = s[1 : len(s)-1]
		}
	} else if host == "" {
		host = "localhost"
	}
	if _, err := netip.ParseAddr(host); err != nil && !hostName.MatchString(host) || strings.ContainsAny(host, "[]") {
		return Endpoint{}, errors.New("the host is neither a name nor an IP address")
	}
	if _, err := strconv.Atoi(host); err == nil {
		return Endpoint{}, errors.New("it has no host; write host:port")
	}
	n, err := strconv.Atoi(port)
	if err != nil {
		return Endpoint{}, errors.New("the port is not a number")
	}
	if n < 1 || n > 65535 {
		return Endpoint{}, errors.New("the port is not between 1 and 65535")
	}
	return Endpoint{Network: "tcp", Address: net.JoinHostPort(host, strconv.Itoa(n)), TLS: secure}, nil
}
