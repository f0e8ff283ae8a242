package site

import (
	"net"
	"net/http"
	"net/netip"
	"strings"

	"github.com/caddyetcd/caddy-etcd/internal/rpc"
)

// mendAuthority gives a gRPC call a host, if its :authority is not one. etcd ignores that field,
// and its own clients have sent all manner of things in it, such as "#initially=[10.0.0.1:2379]".
//
// The host is one that the client could have sent itself on this connection: the name in
// its TLS greeting, or else the address that the authority names, or else the listener's.
func mendAuthority(r *http.Request) {
	if isHost(r.Host) || !rpc.IsGRPC(r) {
		return
	}
	local := "localhost"
	if addr, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr); ok {
		local = netip.AddrPortFrom(addr.AddrPort().Addr().Unmap().WithZone(""), addr.AddrPort().Port()).String()
	}
	named := namedAddress(r.Host)
	host, _, _ := net.SplitHostPort(named)
	switch {
	case r.TLS != nil && r.TLS.ServerName != "":
		if r.Host = r.TLS.ServerName; strings.EqualFold(host, r.TLS.ServerName) {
			r.Host = named
		}
	case named != "" && (r.TLS == nil || net.ParseIP(host) != nil):
		r.Host = named
	default:
		r.Host = local
	}
}

// namedAddress returns the host and port in an odd authority, if it has just one.
func namedAddress(authority string) string {
	if _, list, ok := strings.Cut(authority, "initially=["); ok {
		authority = strings.TrimSuffix(list, "]")
	}
	if strings.ContainsAny(authority, ";,") {
		return ""
	}
	address := authority[strings.LastIndex(authority, "/")+1:]
	if _, _, err := net.SplitHostPort(address); err != nil || !isHost(address) {
		return ""
	}
	return address
}

// isHost reports whether s is a name or an IP address, with or without a port.
func isHost(s string) bool {
	host := s
	if i := strings.LastIndexByte(s, ':'); i > strings.LastIndexByte(s, ']') {
		if host = s[:i]; i == len(s)-1 || strings.Trim(s[i+1:], "0123456789") != "" {
			return false
		}
	}
	if inner, bracketed := strings.CutPrefix(host, "["); bracketed {
		ip, closed := strings.CutSuffix(inner, "]")
		return closed && strings.Contains(ip, ":") && net.ParseIP(ip) != nil
	}
	return strings.Trim(host, ".") != "" && !strings.ContainsFunc(host, func(c rune) bool {
		return (c < 'a' || c > 'z') && (c < 'A' || c > 'Z') && (c < '0' || c > '9') && c != '.' && c != '-' && c != '_'
	})
}
