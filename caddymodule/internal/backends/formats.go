package backends

import (
	"cmp"
	"encoding/json"
	"net"
	"strconv"
	"strings"
)

// A registration has the fields in which the frameworks put an address. No two use one field
// for it.
type registration struct {
	// Kitex and Hertz.
	Network, Address string
	// SkyDNS.
	Host string
	Port int
	// go-micro. Its first releases gave the port apart.
	Nodes []struct {
		Address string
		Port    int
	}
	// Kratos, whose endpoints are URLs. Those of go-micro are objects that describe its methods.
	Endpoints []json.RawMessage
}

// registered returns the addresses in a JSON value, unchecked.
func registered(value []byte) (addresses []string) {
	// This is what etcd's naming/endpoints package writes, whatever else the value has. Op 1 is a removal.
	var update struct {
		Op   int
		Addr string
	}
	var r registration
	switch {
	case json.Unmarshal(value, &update) != nil, update.Op != 0:
		return nil
	case update.Addr != "":
		return []string{update.Addr}
	case json.Unmarshal(value, &r) != nil:
		return nil
	case r.Address != "" && strings.HasPrefix(cmp.Or(r.Network, "tcp"), "tcp"):
		return []string{r.Address}
	case r.Host != "":
		return []string{withPort(r.Host, r.Port)}
	case len(r.Nodes) == 0:
		return kratosEndpoints(r.Endpoints)
	}
	for _, node := range r.Nodes {
		addresses = append(addresses, withPort(node.Address, node.Port))
	}
	return addresses
}

func withPort(address string, port int) string {
	if port == 0 {
		return address
	}
	return net.JoinHostPort(address, strconv.Itoa(port))
}

// kratosEndpoints returns an instance's HTTP servers, or if it has none, its gRPC servers.
// Caddy has one transport for all backends, so it could not use both.
func kratosEndpoints(endpoints []json.RawMessage) []string {
	var web, grpc []string
	for _, endpoint := range endpoints {
		var url string
		_ = json.Unmarshal(endpoint, &url) // What is not a string has no scheme.
		scheme, rest, _ := strings.Cut(url, "://")
		// Older releases of Kratos say so in the query, and not in the scheme.
		secure := scheme == "https" || scheme == "grpcs" || strings.Contains(rest, "isSecure=true")
		url = "http://" + rest
		if secure {
			url = "https://" + rest
		}
		switch scheme {
		case "http", "https":
			web = append(web, url)
		case "grpc", "grpcs":
			grpc = append(grpc, url)
		}
	}
	if len(web) > 0 {
		return web
	}
	return grpc
}
