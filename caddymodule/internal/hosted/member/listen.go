package member

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"time"
)

const lookupTimeout = 5 * time.Second

// urlsOf returns what to listen on for an address, and what to advertise. etcd binds
// only to IP addresses and localhost, so any other name is looked up here.
func urlsOf(ctx context.Context, address string) (listen, advertise []url.URL, err error) {
	if address == "" {
		return nil, nil, nil
	}
	u, err := url.Parse(address)
	if err != nil {
		return nil, nil, fmt.Errorf("the member's address: %w", err)
	}
	advertise = []url.URL{*u}
	_, notIP := netip.ParseAddr(u.Hostname())
	if notIP == nil || u.Hostname() == "localhost" || isSocket(*u) {
		return []url.URL{*u}, advertise, nil
	}

	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	resolved, err := net.DefaultResolver.LookupNetIP(ctx, "ip", u.Hostname())
	if err != nil {
		return nil, nil, fmt.Errorf("the member listens on what the name in %s resolves to: %w", address, err)
	}
	listen, err = localURLs(*u, resolved)
	return listen, advertise, err
}

func isSocket(u url.URL) bool { return strings.HasPrefix(u.Scheme, "unix") }

// localURLs returns u with each of its name's addresses that this machine has. A name
// may well have others, such as an IPv6 address on a machine without IPv6.
func localURLs(u url.URL, resolved []netip.Addr) ([]url.URL, error) {
	var local []url.URL
	for _, addr := range resolved {
		bind := u
		bind.Host = net.JoinHostPort(addr.Unmap().String(), u.Port())
		if isLocal(addr.Unmap()) && !slices.Contains(local, bind) {
			local = append(local, bind)
		}
	}
	if len(local) == 0 {
		return nil, fmt.Errorf("the name in %s resolves to %v, which this machine does not have; "+
			"give the name the address to listen on in this machine's hosts file", &u, resolved)
	}
	return local, nil
}

func isLocal(addr netip.Addr) bool {
	l, err := net.Listen("tcp", netip.AddrPortFrom(addr, 0).String())
	if err != nil {
		return false
	}
	_ = l.Close()
	return true
}
