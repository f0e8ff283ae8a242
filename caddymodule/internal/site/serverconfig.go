package site

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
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
	TLSPolicies []json.RawMessage      `json:"tls_connection_policies"`
	Wrappers    []object               `json:"listener_wrappers"`

	// fields is all of the server's JSON.
	fields map[string]json.RawMessage
	server *caddyhttp.Server
	// httpPort is the app's, or 0. On that port no server uses TLS.
	httpPort int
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
	Group    string          `json:"group,omitempty"`
	Match    []matcherSet    `json:"match,omitempty"`
	Handle   []handlerConfig `json:"handle"`
	Terminal bool            `json:"terminal,omitempty"`
}

// A handlerConfig is either a list of routes that run in its place, as a subroute
// or an invoke is, or a module of which only the JSON is known.
type handlerConfig struct {
	Name string
	// Fields is the module's JSON. It is nil for a list of routes.
	Fields object
	// Routes is the list, or the named routes that the module invokes from within.
	Routes []routeConfig

	// module is what Caddy made of one of the plugin's own handlers. It is nil for
	// one that is hidden in another module's Fields.
	module caddy.Module
	// recurses is whether it invokes a named route that it is inside of.
	recurses bool
}

func (h *handlerConfig) UnmarshalJSON(text []byte) error {
	if err := decode(text, &h.Fields); err != nil {
		return err
	}
	h.Name, _ = h.Fields["handler"].(string)
	// A subroute with error routes of its own is more than a list.
	if h.Name != "subroute" || h.Fields["routes"] == nil || len(h.Fields) > 2 {
		return nil
	}
	var subroute struct{ Routes []routeConfig }
	err := decode(text, &subroute)
	h.Fields, h.Routes = nil, subroute.Routes
	return err
}

func (h handlerConfig) isList() bool { return h.Fields == nil }

// has reports whether test holds for h, or for any handler inside it.
func (h handlerConfig) has(test func(handlerConfig) bool) bool {
	found := !h.isList() && test(h)
	for _, field := range h.Fields {
		eachObject(field, func(fields object) {
			if name, ok := fields["handler"].(string); ok {
				found = found || test(handlerConfig{Name: name, Fields: fields})
			}
		})
	}
	return found || slices.ContainsFunc(h.Routes, func(r routeConfig) bool { return r.has(test) })
}

func (r routeConfig) has(test func(handlerConfig) bool) bool {
	return slices.ContainsFunc(r.Handle, func(h handlerConfig) bool { return h.has(test) })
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
	var app struct {
		Servers  map[string]json.RawMessage
		HTTPPort int `json:"http_port"`
	}
	if json.Unmarshal(appJSON, &app) != nil || app.Servers[server.Name()] == nil {
		return nil, errors.New("this build of Caddy does not show the server's config")
	}
	c, text := &serverConfig{server: server, httpPort: app.HTTPPort}, app.Servers[server.Name()]
	if err := errors.Join(decode(text, c), decode(text, &c.fields)); err != nil {
		return nil, fmt.Errorf("decoding the server's config: %w", err)
	}
	linkModules(c.Routes, server.Routes)
	if server.Errors != nil {
		linkModules(c.Errors.Routes, server.Errors.Routes)
	}
	for name, route := range server.NamedRoutes {
		if route != nil {
			linkModules([]routeConfig{c.NamedRoutes[name]}, caddyhttp.RouteList{*route})
		}
	}
	c.Routes, c.Errors.Routes = c.inline(c.Routes, nil), c.inline(c.Errors.Routes, nil)
	return c, nil
}

// linkModules sets the module of the plugin's handlers. It pairs handlers and not
// routes, because automatic HTTPS inserts routes that are not in the JSON.
func linkModules(configs []routeConfig, routes caddyhttp.RouteList) {
	linked := func(name string) bool { return name == "subroute" || isOwnHandler(name) }
	var modules []caddyhttp.MiddlewareHandler
	for _, route := range routes {
		modules = append(modules, route.Handlers...)
	}
	modules = slices.DeleteFunc(modules, func(m caddyhttp.MiddlewareHandler) bool { return !linked(caddy.GetModuleName(m)) })
	for _, route := range configs {
		for i, h := range route.Handle {
			if !linked(h.Name) || len(modules) == 0 {
				continue
			}
			if subroute, ok := modules[0].(*caddyhttp.Subroute); ok {
				linkModules(h.Routes, subroute.Routes)
			} else {
				route.Handle[i].module, _ = modules[0].(caddy.Module)
			}
			modules = modules[1:]
		}
	}
}

// inline returns a copy of routes with each named route where it is invoked. The
// callers are the named routes that these are inside of.
func (c *serverConfig) inline(routes []routeConfig, callers []string) []routeConfig {
	routes = slices.Clone(routes)
	for i := range routes {
		routes[i].Handle = slices.Clone(routes[i].Handle)
		for j := range routes[i].Handle {
			h := &routes[i].Handle[j]
			h.Routes = c.inline(h.Routes, callers)
			eachObject(h.Fields, func(fields object) {
				name, _ := fields["name"].(string)
				named, ok := c.NamedRoutes[name]
				switch {
				case !ok || fields["handler"] != "invoke":
				case slices.Contains(callers, name):
					h.recurses = true
				default:
					h.Routes = append(h.Routes, c.inline([]routeConfig{named}, append(slices.Clip(callers), name))...)
				}
			})
			if h.Name == "invoke" && len(h.Routes) > 0 {
				h.Fields = nil
			}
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
