package site

import (
	"errors"
	"maps"
	"slices"

	"github.com/caddyserver/caddy/v2"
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
