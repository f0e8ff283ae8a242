package caddymodule

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/caddyserver/caddy/v2"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/call/pipeline"
	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// clusters holds a *sharedCluster by name.
var clusters = caddy.NewUsagePool()

// A sharedCluster is a cluster, and the configs that want it.
type sharedCluster struct {
	*cluster.Cluster
	name  string
	log   *movableLog
	calls pipeline.Shared

	mu sync.Mutex
	// The first of offers is in effect. Caddy withdraws an old config only once
	// its successor has loaded, so a reload that fails is never applied at all.
	offers []*Cluster
}

func shareCluster(name string, log *zap.Logger) *sharedCluster {
	value, _, _ := clusters.LoadOrNew(name, func() (caddy.Destructor, error) {
		s := &sharedCluster{name: name, log: newMovableLog(log)}
		s.Cluster = cluster.New(name, s.log.Logger)
		return s, nil
	})
	return value.(*sharedCluster)
}

func (s *sharedCluster) offer(c *Cluster) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.offers = append(s.offers, c)
	s.apply()
}

func (s *sharedCluster) withdraw(c *Cluster) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.offers = slices.DeleteFunc(s.offers, func(other *Cluster) bool { return other == c })
	s.apply()
}

func (s *sharedCluster) apply() {
	if len(s.offers) == 0 {
		return
	}
	c := s.offers[0]
	s.log.moveTo(c.log)
	contain.SetLog(c.log)
	s.Configure(c.config)
	if c.host != nil {
		c.host.apply(c)
	}
}

func (s *sharedCluster) Destruct() error {
	s.Close()
	return nil
}

// runningClusters goes by the pool rather than by a config's app: after a failed
// reload, Caddy's admin endpoint belongs to the config that failed.
func runningClusters() map[string]*sharedCluster {
	running := map[string]*sharedCluster{}
	for name, s := range clusters.Range {
		running[name.(string)] = s.(*sharedCluster)
	}
	return running
}

// A movableLog writes to the log of whichever config is in effect. The outputs
// of an earlier config may have been closed.
type movableLog struct {
	*zap.Logger
	target atomic.Pointer[zap.Logger]
}

func newMovableLog(log *zap.Logger) *movableLog {
	m := new(movableLog)
	m.moveTo(log)
	m.Logger = zap.New(movableCore{log: m}).Named(log.Name())
	return m
}

func (m *movableLog) moveTo(log *zap.Logger) { m.target.Store(log) }

type movableCore struct {
	log    *movableLog
	fields []zapcore.Field
}

func (c movableCore) core() zapcore.Core { return c.log.target.Load().Core() }

func (c movableCore) Enabled(level zapcore.Level) bool { return c.core().Enabled(level) }
func (c movableCore) Sync() error                      { return c.core().Sync() }

func (c movableCore) With(fields []zapcore.Field) zapcore.Core {
	return movableCore{c.log, slices.Concat(c.fields, fields)}
}

func (c movableCore) Check(entry zapcore.Entry, checked *zapcore.CheckedEntry) *zapcore.CheckedEntry {
	return c.core().With(c.fields).Check(entry, checked)
}

func (c movableCore) Write(entry zapcore.Entry, fields []zapcore.Field) error {
	return c.core().With(c.fields).Write(entry, fields)
}

// A task is a loop that a module owns, and that nothing would replace. The zero value has not started.
type task struct {
	cancel context.CancelFunc
	done   chan struct{}
}

// start does nothing if the task has started. If run panics, the cluster is no longer ready.
func (t *task) start(cluster *sharedCluster, run func(context.Context)) {
	if t.done != nil {
		return
	}
	ctx, cancel := context.WithCancel(cluster.Scoped(context.Background()))
	t.cancel, t.done = cancel, make(chan struct{})
	contain.Go(func() { defer close(t.done); contain.Together(ctx, run) })
}

// Destruct stops the task, if it has started, and waits for it.
func (t *task) Destruct() error {
	if t.done != nil {
		t.cancel()
		<-t.done
	}
	return nil
}
