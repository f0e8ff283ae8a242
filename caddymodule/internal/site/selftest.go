package site

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"

	"github.com/caddyserver/caddy/v2"
	"github.com/caddyserver/caddy/v2/modules/caddyhttp"
)

// Servers are those of one config that have a module of the plugin's.
type Servers []*loadedServer

// ServersOf is for a config that has been provisioned.
func ServersOf(ctx caddy.Context) Servers {
	events, _ := ctx.AppIfConfigured("events")
	if l, ok := loads.Load(events); ok {
		return slices.Collect(maps.Values(l.(*load).servers))
	}
	return nil
}

// CheckRoutes fails if the guards of a handler could not be read.
func (all Servers) CheckRoutes() error {
	for _, server := range all {
		if _, err := server.config(); err != nil && server.hasSite {
			return err
		}
	}
	return nil
}

// CheckLoggers fails if a server that has secrets could log them.
func (all Servers) CheckLoggers() error {
	for _, server := range all {
		loggers := loggersOf(server.Server)
		redacted := len(loggers) > 0
		for _, logger := range loggers {
			_, wrapped := (*logger).Core().(redactingCore)
			redacted = redacted && wrapped
		}
		if server.secrets != nil && !redacted {
			return errors.New("they cannot all be reached, so tokens would be logged")
		}
	}
	return nil
}

// CheckPlacement fails if Caddy does not provision routes as place expects. A handler that does
// not exist stops the provisioning at the moment when one of the plugin's would call place.
func CheckPlacement() error {
	var routes caddyhttp.RouteList
	if err := json.Unmarshal([]byte(`[
		{"match": [{"host": ["before"]}], "handle": [{"handler": "vars"}], "terminal": true},
		{"match": [{"host": ["own"]}], "handle": [{"handler": "missing"}]}
	]`), &routes); err != nil {
		return err
	}
	ctx, cancel := caddy.NewContext(caddy.Context{Context: context.Background()})
	defer cancel()
	_ = routes.Provision(ctx)
	if p := place(ctx, routes); !slices.Equal(p.hosts, []string{"own"}) || !slices.Equal(p.foreign, []string{"before"}) {
		return errors.New("a handler cannot tell which site it is in")
	}
	return nil
}
