// Package call has what the stages of the pipeline share: the table of methods, the call with its
// caller, and the reply.
//
// A call goes in through the stages in order, and its reply comes back through them in reverse. A
// stage may refuse the call, change it, answer it or pass it on, and knows no other stage. It leaves
// what later ones need on the Call. Package pipeline lists the stages, and each is a package
// under stage/.
//
// A watch or keep-alive stream passes through once, as it opens. It then goes on without a
// goroutine, and with no more of the Call than the rules that stages have put on it.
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
