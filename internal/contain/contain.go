// Package contain keeps a panic in the plugin's goroutines from ending Caddy,
// and with it every other site.
//
// A panic ends the call, connection or loop that it happened in, and no more. Code whose
// panic would leave somebody waiting uses Do or Handle, and passes the error on. A loop that
// a cluster needs runs in that cluster's Scope.
package contain

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// ErrPanic stands for a panic, whose own text is only in the log. Its status sends
// a client to another proxy.
var ErrPanic = status.Error(codes.Unavailable, "etcd_proxy: the plugin has panicked; see the log")

var logger atomic.Pointer[zap.Logger]

func init() { SetLog(zap.Must(zap.NewProduction())) }

// SetLog says where panics are reported.
func SetLog(log *zap.Logger) { logger.Store(log) }

func report(p any) {
	logger.Load().Error("contained a panic", zap.String("panic", fmt.Sprint(p)), zap.StackSkip("stack", 2))
}

// Handle must itself be deferred. After a panic it gives ErrPanic to fail.
func Handle(fail func(error)) {
	if p := recover(); p != nil {
		report(p)
		fail(ErrPanic)
	}
}

// Do returns f's error, or ErrPanic.
func Do(f func() error) (err error) {
	defer Handle(func(panicked error) { err = panicked })
	return f()
}

// Func is Do for a goroutine that a library starts.
func Func(f func() error) func() error { return func() error { return Do(f) } }

func run(f func()) {
	defer Handle(func(error) {})
	f()
}

// Go is the go statement.
func Go(f func()) { go run(f) }

// After is time.AfterFunc.
func After(d time.Duration, f func()) *time.Timer {
	return time.AfterFunc(d, func() { run(f) })
}

// OnDone is context.AfterFunc.
func OnDone(ctx context.Context, f func()) (stop func() bool) {
	return context.AfterFunc(ctx, func() { run(f) })
}

// A Group is a sync.WaitGroup.
type Group struct{ running sync.WaitGroup }

// Go starts f.
func (g *Group) Go(f func()) { g.running.Go(func() { run(f) }) }

// Wait returns once every f has returned or panicked.
func (g *Group) Wait() { g.running.Wait() }
