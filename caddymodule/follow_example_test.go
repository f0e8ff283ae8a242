package caddymodule_test

import (
	"context"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"

	"github.com/caddyetcd/caddy-etcd/caddymodule"
)

// Flags is a Caddy app that keeps the keys under /flags/ in a map.
type Flags struct {
	current atomic.Pointer[map[string]string]
	stop    context.CancelFunc
	running sync.WaitGroup
}

func (*Flags) CaddyModule() caddy.ModuleInfo {
	return caddy.ModuleInfo{ID: "flags", New: func() caddy.Module { return new(Flags) }}
}

func (f *Flags) Provision(ctx caddy.Context) error {
	app, err := ctx.App("etcd")
	if err != nil {
		return err
	}
	following, stop := context.WithCancel(ctx)
	f.stop = stop
	log := ctx.Logger()
	f.running.Go(func() {
		if err := app.(*caddymodule.App).Follow(following, "", "/flags/", f.apply); following.Err() == nil {
			log.Error("cannot follow the flags", zap.Error(err))
		}
	})
	return nil
}

func (f *Flags) apply(u caddymodule.Update) error {
	next := map[string]string{}
	if !u.Snapshot {
		maps.Copy(next, *f.current.Load())
	}
	for _, item := range u.Items {
		if item.Deleted {
			delete(next, string(item.Key))
		} else {
			next[string(item.Key)] = string(item.Value)
		}
	}
	f.current.Store(&next)
	return nil
}

func (*Flags) Start() error { return nil }
func (*Flags) Stop() error  { return nil }

func (f *Flags) Cleanup() error {
	if f.stop != nil {
		f.stop()
	}
	f.running.Wait()
	return nil
}

func ExampleApp_Follow() {
	caddy.RegisterModule(new(Flags))
}
