package site

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// An object is a piece of Caddy's JSON whose fields belong to some other module.
type object = map[string]any

// A serverConfig is an HTTP server as its operator wrote it. Provisioned modules
// cannot stand in for that: they drop the JSON of the modules inside them, and add
// state of their own. It is not changed once read.
type serverConfig struct {
	Routes []routeConfig `json:"routes"`
	Errors struct {
		Routes []routeConfig `json:"routes"`
	} `json:"errors"`
	NamedRoutes map[string]routeConfig `json:"named_routes"`
	TLSPolicies []object               `json:"tls_connection_policies"`
	Wrappers    []object               `json:"listener_wrappers"`

	// fields is all of the server's JSON.
	fields map[string]json.RawMessage
	server *caddyhttp.Server
}

// otherWrappers returns the listener wrappers but the plugin's, which lets everyone through.
// Having none is nil, however it came about.
func (c *serverConfig) otherWrappers() (others []object) {
	for _, w := range c.Wrappers {
		if w["wrapper"] != wrapperName {
			others = append(others, w)
		}
	}
	return others
}

type routeConfig struct {
	Group    string          `json:"group"`
	Match    []object        `json:"match"`
	Handle   []handlerConfig `json:"handle"`
	Terminal bool            `json:"terminal"`

	// matchers is what Caddy made of Match.
	matchers caddyhttp.MatcherSets
}

type handlerConfig struct {
	name string
	// fields is the module's JSON, less the routes of a subroute.
	fields object
	// routes are those of a subroute, or the named routes that the module invokes.
	routes []routeConfig
	// recurses is whether it invokes a named route that it is inside of.
	recurses bool
	// module is what Caddy made of it.
	module caddyhttp.MiddlewareHandler
}

func (h *handlerConfig) UnmarshalJSON(text []byte) error {
	if err := decode(text, &h.fields); err != nil {
		return err
	}
	h.name, _ = h.fields["handler"].(string)
	if h.name != "subroute" {
		return nil
	}
	var subroute struct{ Routes []routeConfig }
	err := decode(text, &subroute)
	h.routes = subroute.Routes
	delete(h.fields, "routes")
	return err
}

// httpAppJSON returns the JSON of the HTTP app that ctx is provisioning, or nil.
// Caddy keeps it until that app is provisioned, but has no accessor for it, and its
// admin API is locked during a load.
func httpAppJSON(ctx caddy.Context) []byte {
	config := reflect.ValueOf(ctx).FieldByName("cfg")
	if !config.IsValid() || config.Type() != reflect.TypeFor[*caddy.Config]() || config.IsNil() {
		return nil
	}
	app := config.Elem().FieldByName("AppsRaw").MapIndex(reflect.ValueOf("http"))
	if !app.IsValid() {
		return nil
	}
	return app.Bytes()
}

// readServerConfig finds a provisioned server in its app's JSON.
func readServerConfig(appJSON []byte, server *caddyhttp.Server) (*serverConfig, error) {
	var app struct{ Servers map[string]json.RawMessage }
	if json.Unmarshal(appJSON, &app) != nil || app.Servers[server.Name()] == nil {
		return nil, errors.New("the server's JSON is not in caddy.Context")
	}
	c, text := &serverConfig{server: server}, app.Servers[server.Name()]
	if err := errors.Join(decode(text, c), decode(text, &c.fields)); err != nil {
		return nil, fmt.Errorf("decoding the server's config: %w", err)
	}
	linked := link(c.Routes, server.Routes)
	if server.Errors != nil {
		linked = linked && link(c.Errors.Routes, server.Errors.Routes)
	}
	for name, route := range server.NamedRoutes {
		named := []routeConfig{c.NamedRoutes[name]}
		linked = linked && link(named, caddyhttp.RouteList{*route})
		c.NamedRoutes[name] = named[0]
	}
	if !linked {
		return nil, errors.New("the server's routes do not have the shape of its JSON")
	}
	c.Routes, c.Errors.Routes = c.inline(c.Routes, nil), c.inline(c.Errors.Routes, nil)
	return c, nil
}

// link pairs configs with what Caddy made of them, and reports whether the two have the same shape.
func link(configs []routeConfig, routes caddyhttp.RouteList) bool {
	// Automatic HTTPS inserts redirects. A handler that was loaded from JSON is always a pointer.
	routes = slices.DeleteFunc(slices.Clone(routes), func(route caddyhttp.Route) bool {
		return len(route.Handlers) > 0 && reflect.TypeOf(route.Handlers[0]).Kind() != reflect.Pointer
	})
	if len(routes) != len(configs) {
		return false
	}
	for i, route := range routes {
		if len(route.Handlers) != len(configs[i].Handle) {
			return false
		}
		configs[i].matchers = route.MatcherSets
		for j, module := range route.Handlers {
			h := &configs[i].Handle[j]
			h.module = module
			subroute, ok := module.(*caddyhttp.Subroute)
			if ok && !link(h.routes, subroute.Routes) {
				return false
			}
		}
	}
	return true
}

// inline returns a copy of routes with each named route where it is invoked. The
// callers are the named routes that these are inside of.
func (c *serverConfig) inline(routes []routeConfig, callers []string) []routeConfig {
	routes = slices.Clone(routes)
	for i := range routes {
		routes[i].Handle = slices.Clone(routes[i].Handle)
		for j := range routes[i].Handle {
			h := &routes[i].Handle[j]
			h.routes = c.inline(h.routes, callers)
			eachObject(h.fields, func(fields object) {
				name, _ := fields["name"].(string)
				named, ok := c.NamedRoutes[name]
				switch {
				case !ok || fields["handler"] != "invoke":
				case slices.Contains(callers, name):
					h.recurses = true
				default:
					h.routes = append(h.routes, c.inline([]routeConfig{named}, append(slices.Clip(callers), name))...)
				}
			})
		}
	}
	return routes
}

// decode is json.Unmarshal without the rounding of large numbers.
func decode(text []byte, to any) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	return decoder.Decode(to)
}

// eachObject visits every object in decoded JSON, in a fixed order.
func eachObject(value any, visit func(object)) {
	switch value := value.(type) {
	case []any:
		for _, item := range value {
			eachObject(item, visit)
		}
	case object:
		visit(value)
		for _, name := range slices.Sorted(maps.Keys(value)) {
			eachObject(value[name], visit)
		}
	}
}

// stringsIn returns the strings of a decoded JSON array.
func stringsIn(value any) (texts []string) {
	items, _ := value.([]any)
	for _, item := range items {
		if text, ok := item.(string); ok {
			texts = append(texts, text)
		}
	}
	return texts
}

// mentions reports whether pattern is found in the JSON of value.
func mentions(value any, pattern *regexp.Regexp) bool {
	text, err := json.Marshal(value)
	return err != nil || pattern.Match(text)
}
