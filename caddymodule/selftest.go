package caddymodule

// Any other plugin in an xcaddy build can raise Caddy, grpc-go or etcd. The compiler finds a change
// to their API, but not one to a private field, an error's text or an order of events. So where
// such a change would give a wrong result or leak a secret, a check here refuses to start instead.

import (
	"errors"
	"fmt"
	"sync"

	"github.com/caddyserver/caddy/v2"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cli"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/hosted/member"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/site"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	caddyModule = "github.com/caddyserver/caddy/v2"
	grpcModule  = "google.golang.org/grpc"
	etcdModule  = "go.etcd.io/etcd/server/v3"
)

// A check tries one thing that the plugin does with a Go module's private parts.
type check struct {
	name, module string
	run          func() error
}

// buildChecks do not depend on the config, so a reload does not repeat them.
var buildChecks = []check{
	{"stream IDs", grpcModule, sync.OnceValue(upstream.CheckStreamIDs)},
	{"unsent calls", grpcModule, sync.OnceValue(upstream.CheckUnsent)},
	{"revision counter", etcdModule, sync.OnceValue(mirror.CheckCounter)},
	{"member's log", etcdModule, sync.OnceValue(member.CheckRedaction)},
}

// selfTest is for a config that has been provisioned.
func selfTest(ctx caddy.Context) error {
	servers := site.ServersOf(ctx)
	return runChecks(append([]check{
		{"server's routes", caddyModule, servers.CheckRoutes},
		{"server's loggers", caddyModule, servers.CheckLoggers},
	}, buildChecks...))
}

func runChecks(checks []check) error {
	var errs []error
	for _, c := range checks {
		if err := contain.Do(c.run); err != nil {
			errs = append(errs, fmt.Errorf("self-test %q fails with %s %s: %w; upgrade the plugin, or build with the version of that module in the plugin's go.mod",
				c.name, c.module, cli.ModuleVersion(c.module), err))
		}
	}
	return errors.Join(errs...)
}
