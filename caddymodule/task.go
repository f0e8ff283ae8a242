package caddymodule

import (
	"context"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// A task is a goroutine that a module owns.
type task struct {
	cancel context.CancelFunc
	done   chan struct{}
}

// startTask starts a loop that nothing would replace. If it panics, the cluster is no longer ready.
func (s *sharedCluster) startTask(run func(context.Context)) *task {
	ctx, cancel := context.WithCancel(s.Scoped(context.Background()))
	t := &task{cancel, make(chan struct{})}
	contain.Go(func() { defer close(t.done); contain.Together(ctx, run) })
	return t
}

// Destruct stops the task and waits for it. It may be called on nil.
func (t *task) Destruct() error {
	if t != nil {
		t.cancel()
		<-t.done
	}
	return nil
}
