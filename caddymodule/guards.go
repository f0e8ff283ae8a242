package caddymodule

import (
	"crypto/sha256"
	"encoding/json"
	"hash"
	"maps"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// guardFields are the parts of Caddy's JSON that decide who gets to a handler:
// authentication, address matchers, and client certificates.
var guardFields = []string{"providers", "remote_ip", "client_ip", "client_authentication"}

// describeRoute returns the hosts of the server's route that is being
// provisioned, and a digest of what guards it. Caddy provisions a server's
// matchers first, then its routes in order, and clears each route's JSON after.
func describeRoute(server *caddyhttp.Server) (hosts []string, guards string) {
	sum := sha256.New()
	if i := slices.IndexFunc(server.Routes, func(r caddyhttp.Route) bool { return len(r.HandlersRaw) > 0 }); i >= 0 {
		for _, matcher := range slices.Concat(server.Routes[i].MatcherSets...) {
			if match, ok := matcher.(*caddyhttp.MatchHost); ok {
				hosts = append(hosts, *match...)
			}
		}
		for _, handler := range server.Routes[i].HandlersRaw {
			digestGuards(sum, handler)
		}
	}
	if policies, err := json.Marshal(server.TLSConnPolicies); err == nil {
		digestGuards(sum, policies)
	}
	return hosts, string(sum.Sum(nil))
}

func digestGuards(sum hash.Hash, config json.RawMessage) {
	var list []json.RawMessage
	var object map[string]json.RawMessage
	if json.Unmarshal(config, &list) != nil && json.Unmarshal(config, &object) != nil {
		return
	}
	for _, item := range list {
		digestGuards(sum, item)
	}
	for _, name := range slices.Sorted(maps.Keys(object)) {
		if slices.Contains(guardFields, name) {
			_, _ = sum.Write(object[name])
		} else {
			digestGuards(sum, object[name])
		}
	}
}
