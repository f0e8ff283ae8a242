package site

import (
	"net/http"
	"slices"

	"github.com/caddyserver/caddy/v2/modules/caddyhttp"

	"github.com/caddyetcd/caddy-etcd/internal/browser"
)

// RefuseOtherSites answers 403 if another site's page has made r through a visitor's browser, and
// reports whether it did.
func RefuseOtherSites(w http.ResponseWriter, r *http.Request) bool {
	err := browser.Check(w.Header(), r, hostIsConfigured)
	if err != nil {
		http.Error(w, err.Error(), http.StatusForbidden)
	}
	return err != nil
}

// hostIsConfigured reports whether r's host is in a site's address, or in another host matcher, of its server.
func hostIsConfigured(r *http.Request) bool {
	server, ok := r.Context().Value(caddyhttp.ServerCtxKey).(*caddyhttp.Server)
	return ok && anyHostMatches(server.Routes, r)
}

func anyHostMatches(routes caddyhttp.RouteList, r *http.Request) bool {
	for _, route := range routes {
		for _, matcher := range slices.Concat(route.MatcherSets...) {
			hosts, ok := matcher.(*caddyhttp.MatchHost)
			if ok && hosts.Match(r) {
				return true
			}
		}
		for _, handler := range route.Handlers {
			subroute, ok := handler.(*caddyhttp.Subroute)
			if ok && anyHostMatches(subroute.Routes, r) {
				return true
			}
		}
	}
	return false
}
