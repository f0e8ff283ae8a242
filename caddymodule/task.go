package caddymodule

import (
	"context"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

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
