package console

import (
	"net/http"
	"strings"
)

// An access is who may call a route.
type access int

const (
	rootOnly access = iota
	// anyVisitor is whoever has passed the gate. The route itself decides which keys to show.
	anyVisitor
	// anybody is for the ways in and out.
	anybody
)

type endpoint struct {
	method string
	access access
	serve  func(*Console, call) error
}

var endpoints = map[string]*endpoint{
	"/api/enter":   {http.MethodPost, anybody, (*Console).enter},
	"/api/login":   {http.MethodPost, anybody, (*Console).login},
	"/api/logout":  {http.MethodPost, anybody, (*Console).logout},
	"/api/session": {http.MethodGet, anyVisitor, (*Console).session},

	"/api/overview":   {http.MethodGet, rootOnly, (*Console).overview},
	"/api/members":    {http.MethodGet, rootOnly, (*Console).members},
	"/api/clients":    {http.MethodGet, rootOnly, reading((*Console).clients)},
	"/api/watches":    {http.MethodGet, rootOnly, reading((*Console).watches)},
	"/api/leases":     {http.MethodGet, rootOnly, reading((*Console).leases)},
	"/api/disconnect": {http.MethodPost, rootOnly, (*Console).disconnect},

	"/api/keys":    {http.MethodGet, anyVisitor, reading((*Console).keys)},
	"/api/hot":     {http.MethodGet, anyVisitor, reading((*Console).hot)},
	"/api/key":     {http.MethodGet, anyVisitor, reading((*Console).key)},
	"/api/history": {http.MethodGet, anyVisitor, reading((*Console).history)},
	"/api/tail":    {http.MethodGet, anyVisitor, (*Console).tail},
}

// A Route is one of the console's paths. One of its fields is set.
type Route struct {
	api  *endpoint
	file *file
}

// Lasting reports whether a request for it goes on until it is ended.
func (r Route) Lasting() bool { return r.api == endpoints["/api/tail"] }

// RouteOf reports whether a request is the console's. Its path may start with one of prefixes, which
// have no slash at the end. As in Caddy's matchers, their case does not count.
func RouteOf(r *http.Request, prefixes []string) (Route, bool) {
	path := r.URL.Path
	for _, prefix := range prefixes {
		if len(path) >= len(prefix) && strings.EqualFold(path[:len(prefix)], prefix) {
			if route, ok := routeAt(r.Method, path[len(prefix):]); ok {
				return route, true
			}
		}
	}
	return routeAt(r.Method, path)
}

func routeAt(method, path string) (Route, bool) {
	if api := endpoints[path]; api != nil {
		return Route{api: api}, true
	}
	if path == "" {
		path = "/"
	}
	f := files()[path]
	return Route{file: f}, f != nil && (method == http.MethodGet || method == http.MethodHead)
}
