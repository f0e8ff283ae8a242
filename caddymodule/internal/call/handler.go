package call

import (
	"context"
	"slices"
)

// A Handler answers a call. With neither a reply nor an error it has nothing to send, as when it
// has given the stream to a consumer.
//
// ctx is the stream's, unless a stage has made it last longer.
type Handler func(ctx context.Context, c *Call) (*Reply, error)

// A Stage is one step on the way of a call.
type Stage interface {
	// Concerns reports whether the stage is to see the calls of a method. It is asked once.
	Concerns(*Method) bool
	Handle(ctx context.Context, c *Call, next Handler) (*Reply, error)
}

// Chain returns the handler that takes a method's calls through the stages that concern them,
// and then to last. A stage that is nil is absent.
func Chain(m *Method, stages []Stage, last Handler) Handler {
	handler := last
	for _, stage := range slices.Backward(stages) {
		if stage != nil && stage.Concerns(m) {
			next := handler
			handler = func(ctx context.Context, c *Call) (*Reply, error) { return stage.Handle(ctx, c, next) }
		}
	}
	return handler
}
