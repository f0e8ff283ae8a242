package site

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyetcd/caddy-etcd/internal/h2"
)

// RequireHTTP2 has a server without TLS speak HTTP/2 all the same, which gRPC needs. It fails if
// the operator has turned HTTP/2 off there.
func (s *Site) RequireHTTP2() error {
	if s.Secure() {
		return nil
	}
	adaptProtocols(s.server.Server)
	for i := range s.server.Listen {
		if slices.Contains(protocolsOf(s.server.Server, i), "h2c") {
			return nil
		}
	}
	if len(s.server.Listen) == 0 {
		return nil
	}
	return fmt.Errorf(`gRPC needs HTTP/2, which "protocols" turns off on %s; remove that option, or add h2c to it`, strings.Join(s.server.Listen, ", "))
}

// adaptProtocols gives a server that has no TLS the protocols that its config comes to: h2c for
// h2, and no h3. Caddy would otherwise log that it has skipped HTTP/2, and may one day do so.
func adaptProtocols(server *caddyhttp.Server) {
	if len(server.TLSConnPolicies) > 0 {
		return
	}
	server.Protocols = withoutTLS(server.Protocols)
	for i, protocols := range server.ListenProtocols {
		server.ListenProtocols[i] = withoutTLS(protocols)
	}
}

// withoutTLS returns a new list, because Caddy's servers share their default one.
func withoutTLS(protocols []string) []string {
	if !slices.Contains(protocols, "h2") && !slices.Contains(protocols, "h2c") {
		return protocols
	}
	if slices.Contains(protocols, "h1") {
		return []string{"h1", "h2c"}
	}
	return []string{"h2c"}
}

// protocolsOf returns the protocols of one of a server's addresses.
func protocolsOf(server *caddyhttp.Server, index int) []string {
	if index < len(server.ListenProtocols) && server.ListenProtocols[index] != nil {
		return server.ListenProtocols[index]
	}
	return server.Protocols
}

// AllowManyStreams raises the server's HTTP/2 limits, with or without the listener wrapper. Go's
// default of 250 streams is too few for a client that shares one connection.
func (s *Site) AllowManyStreams() {
	beforeServing(s.server.Server, func(server *http.Server) {
		server.HTTP2 = &http.HTTP2Config{
			MaxConcurrentStreams:          h2.MaxStreams,
			MaxReceiveBufferPerStream:     h2.StreamWindow,
			MaxReceiveBufferPerConnection: h2.ConnWindow,
		}
	})
}
