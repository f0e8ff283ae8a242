package rpc

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc/status"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
)

// A Consumer is the part of a long-lived call that outlasts its handler. It is given each
// request as that comes, so that no goroutine has to wait for one. Its methods are called one
// at a time, and may block until the call's context ends.
type Consumer interface {
	// Receive must not keep msg. An error ends the call.
	Receive(msg []byte) error
	// Drained says that no further request is at hand, and with final, that none will come.
	// It may say so more than once.
	Drained(final bool)
	// Close comes last, when the call's context has ended with cause. The consumer may write
	// until it returns.
	Close(cause error)
}

var errFinished = errors.New("the call has finished")

// Consume gives the call to c, once the handler has returned nil. The handler must not have
// received or sent anything, and must have read what it needs of the call's metadata.
func (s *Stream) Consume(c Consumer) { s.consumer = c }

// Consumer is nil unless Consume has been called.
func (s *Stream) Consumer() Consumer { return s.consumer }

// Finish ends a consumer's call without an error, from any goroutine.
func (s *Stream) Finish() { s.Abort(errFinished) }

// feed gives the consumer requests until there is none to be had. That is when the call or the
// requests have ended, or, if it is detached, when the next has yet to come.
func (s *Stream) feed() {
	defer contain.Handle(s.cancel)
	for s.ctx.Err() == nil {
		msg, err := s.Recv()
		switch {
		case errors.Is(err, errNothingYet):
			return
		case errors.Is(err, io.EOF):
			s.consumer.Drained(true)
			return
		case err == nil:
			err = s.consumer.Receive(msg)
		}
		if err != nil {
			s.cancel(err)
		} else if !s.in.buffered() {
			s.consumer.Drained(false)
		}
	}
}

// closeConsumer returns the status of a call whose context has ended.
func (s *Stream) closeConsumer() *status.Status {
	cause := context.Cause(s.ctx)
	s.consumer.Close(cause)
	if errors.Is(cause, errFinished) {
		return nil
	}
	return s.Status(cause)
}
